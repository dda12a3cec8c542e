"""Penalties and `min_tokens`, from counts of each request's own output.

The counts live on the device, because the host learns a token only while the next step runs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glm_server.engine.hooks.sampling.rows import on_device


def is_penalized(options: Any) -> bool:
    return bool(
        options.frequency_penalty
        or options.presence_penalty
        or options.repetition_penalty != 1
        or options.min_new_tokens
    )


@functools.cache
def _counts(requests: int, vocabulary: int, device: torch.device) -> Tensor:
    """How often each request has output each token. Rows are those of sglang's request pool."""
    return torch.zeros(requests, vocabulary, dtype=torch.int32, device=device)


class Penalties:
    """Applies one step's penalties to the `rows` of the batch that ask for any."""

    def __init__(self, batch: Any, rows: Sequence[int]) -> None:
        requests, device = [batch.reqs[row] for row in rows], batch.req_pool_indices.device
        options = [request.sampling_params for request in requests]
        pool_size = len(batch.req_to_token_pool.req_to_token)
        self._counts = _counts(pool_size, batch.sampling_info.vocab_size, device)
        self._rows = on_device(rows, torch.int64, device)
        self._pool_rows = batch.req_pool_indices[self._rows].long()
        factors = [
            (it.frequency_penalty, it.presence_penalty, it.repetition_penalty, it.min_new_tokens)
            for it in options
        ]
        self._factors = on_device(factors, torch.float32, device).T[..., None, None]
        stops = list(map(_stop_ids, requests))
        most = max(map(len, stops))
        self._stops = on_device([(it * most)[:most] for it in stops], torch.int64, device)
        if batch.forward_mode.is_extend() and not batch.forward_mode.is_target_verify():
            decoding = set(map(id, batch.decoding_reqs or ()))
            for request, pool_row in zip(requests, self._pool_rows.split(1), strict=True):
                if id(request) not in decoding:
                    self._restart(pool_row, request.output_ids)

    def _restart(self, pool_row: Tensor, output: Sequence[int]) -> None:
        """Resets a request's counts at its prefill. A retracted request has output already."""
        self._counts.index_fill_(0, pool_row, 0)
        if output:
            tokens = on_device(list(output), torch.int64, pool_row.device)[None]
            self._add(pool_row, tokens, torch.ones_like(tokens))

    def apply(self, logits: Tensor, drafts: Tensor | None) -> None:
        """`logits` is [requests, positions, vocabulary].

        At position n, the first n `drafts` count as output too.
        """
        own, width = logits[self._rows], logits.shape[1]
        counts = self._counts[self._pool_rows][:, None].repeat(1, width, 1)
        if drafts is not None:
            before = counts.new_ones(len(own), width, width - 1).tril(-1)
            ids = (
                drafts[self._rows, None].long().clamp(0, own.shape[2] - 1)
            )  # a draft may be of NaN
            counts.scatter_add_(2, ids.expand_as(before), before)
        frequency, presence, repetition, least = self._factors
        repeated = torch.where(own < 0, own * repetition, own / repetition)
        own = own.where(counts == 0, repeated - frequency * counts - presence)
        stops = self._stops[:, None].expand(-1, width, -1)
        is_early = counts.sum(2, keepdim=True) < least
        own.scatter_(2, stops, own.gather(2, stops).masked_fill(is_early, -torch.inf))
        logits[self._rows] = own

    def count(self, tokens: Tensor, is_kept: Tensor) -> None:
        """Counts the kept tokens. Both arguments are [requests, positions], for the whole batch."""
        self._add(self._pool_rows, tokens[self._rows].long(), is_kept[self._rows])

    def _add(self, pool_rows: Tensor, tokens: Tensor, amounts: Tensor) -> None:
        cells = pool_rows[:, None] * self._counts.shape[1] + tokens
        self._counts.view(-1).scatter_add_(0, cells.flatten(), amounts.flatten().int())


def _stop_ids(request: Any) -> list[int]:
    tokenizer = request.tokenizer
    others = request.sampling_params.stop_token_ids, request.eos_token_ids
    return list(
        {tokenizer.eos_token_id}.union(
            *filter(None, (*others, tokenizer.additional_stop_token_ids))
        )
    )
