"""Attention over a cache that is sharded across ranks, each of which has its own heads.

Decode steps and short prefills send their queries to every shard, and merge the partial results. A
long prefill gathers its request's cache instead, which moves less data.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from glm_server.checkpoint.dimensions import LATENT, ROPE
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.model.collectives import Collectives
from glm_server.model.step import Step
from glm_server.planning.budget import EXCHANGED_TOKENS
from glm_server.planning.geometry import PAGE, shard_page


@dataclass(frozen=True)
class Query:
    latent: Tensor  # [T, H, 512]
    rope: Tensor
    selection: Tensor
    selected_rows: Tensor  # the selected tokens' rows in this shard's cache

    def of(self, tokens: slice) -> Query:
        return Query(*(it[tokens] for it in vars(self).values()))


@dataclass(frozen=True)
class ShardedAttention:
    ops: Ops
    ranks: Collectives
    most_heads: int  # the most that any rank has; exchanges are padded to it
    cos_sin: Tensor
    scale: float

    def with_rows(self, step: Step) -> Step:
        """Maps each token's slot to this shard's row.

        Tokens of other shards get row 0, which marks padding and is not written.
        """
        rows = self.ops.shard_rows_of(step.slots[:, None], self.ranks.rank, self.ranks.size)
        return replace(step, shard_rows=rows[:, 0].clamp(min=0))

    def attend(self, query: Query, step: Step, cache: Tensor, values: PackedMatrix) -> Tensor:
        if not step.is_prefill:
            return self._send_queries(query, step, cache, values)
        results = [
            self._fetch_keys(query.of(tokens), step.of(tokens), cache, values, length)
            if length
            else self._send_queries(query.of(tokens), step.of(tokens), cache, values)
            for tokens, length in self._runs(step)
        ]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _runs(self, step: Step) -> Iterator[tuple[slice, int]]:
        """Splits a prefill into runs of tokens, each with the length of cache to gather.

        A length of 0 means that sending the queries moves less data.
        """

        def fetches(span: tuple[int, int]) -> bool:
            return span[0] >= PAGE and 2 * span[0] * self.most_heads * self.ranks.size >= span[1]

        start = 0
        for is_long, spans in itertools.groupby(step.spans, fetches):
            sizes = list(spans)
            if not is_long:
                whole, rest = divmod(sum(count for count, _ in sizes), EXCHANGED_TOKENS)
                sizes = [(EXCHANGED_TOKENS, 0)] * whole + [(rest, 0)] * (rest > 0)
            for count, length in sizes:
                yield slice(start, start := start + count), length

    def _send_queries(
        self, query: Query, step: Step, cache: Tensor, values: PackedMatrix
    ) -> Tensor:
        ranks, heads = self.ranks, query.latent.shape[1]
        own = torch.cat([query.latent, query.rope], dim=2)
        if heads < self.most_heads:
            own = pad(own, (0, 0, 0, self.most_heads - heads))
        latent, rope = ranks.all_gather(own).transpose(0, 1).flatten(1, 2).split([LATENT, ROPE], 2)
        parts, log_sums = self.ops.attend_partial(
            latent, rope, self.cos_sin, step.positions, cache, query.selected_rows, self.scale
        )
        # Send both in one message, as bytes, since the log-sums must stay in fp32.
        fields = (it.view(torch.uint8) for it in (parts, log_sums[..., None]))
        sent = torch.cat(
            [it.unflatten(1, (ranks.size, -1)).transpose(0, 1) for it in fields], dim=3
        )
        received = ranks.all_to_all(sent).permute(1, 2, 0, 3)[:, :heads]
        parts, log_sums = (
            received[..., :-4].view(parts.dtype),
            received[..., -4:].view(torch.float32),
        )
        return self.ops.merge_heads(parts, log_sums[..., 0], values)

    def _fetch_keys(
        self, query: Query, step: Step, cache: Tensor, values: PackedMatrix, length: int
    ) -> Tensor:
        shards, rows = self.ranks.size, shard_page(self.ranks.size)
        pages = step.slot_table[:, :length:PAGE][step.requests[:1]][0] // PAGE
        whole = self.ranks.all_gather(cache.unflatten(0, (-1, rows))[pages]).flatten(0, 2)
        position = torch.arange(length, dtype=torch.int32, device=cache.device)
        page, place = position // PAGE, position % PAGE
        table = (place % shards * len(pages) + page) * rows + place // shards
        slots = self.ops.locate(query.selection, table[None], torch.zeros_like(step.requests))
        rope = self.cos_sin, step.positions
        return self.ops.attend(query.latent, query.rope, *rope, whole, slots, self.scale, values)
