"""One pass through the model: its tokens, where their caches are, and what the layers hand on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor


class Cache(Protocol):
    """`planning.geometry` has the layouts."""

    def latents(self, layer: int) -> Tensor: ...

    def index_keys(self, layer: int) -> Tensor: ...


@dataclass(frozen=True)
class Step:
    positions: Tensor
    slots: Tensor  # the cache row that each token is written to
    requests: Tensor  # each token's row of the slot table
    slot_table: Tensor  # [requests, positions]
    max_length: int  # an upper bound on positions + 1
    cache: Cache
    is_prefill: bool = False  # a prefill never runs in a CUDA graph
    # In a prefill: each request's new tokens and total length.
    spans: Sequence[tuple[int, int]] = ()
    shard_rows: Tensor | None = None  # in place of `slots`, if the attention cache is sharded

    def of(self, tokens: slice) -> Step:
        names = "positions", "slots", "requests", "shard_rows"
        own: dict = {name: it[tokens] for name in names if (it := getattr(self, name)) is not None}
        start, stop, _ = tokens.indices(len(self.positions))
        ends = itertools.accumulate(count for count, _ in self.spans)
        spans = [
            (kept, length)
            for (count, length), end in zip(self.spans, ends, strict=True)
            if (kept := min(end, stop) - max(end - count, start)) > 0
        ]
        return replace(self, **own, spans=spans)


@dataclass(frozen=True)
class LayerState:
    """The residual stream is `hidden + residual`. The next norm adds them, in the same kernel."""

    hidden: Tensor
    residual: Tensor | None = None
    selection: Tensor | None = None  # the positions that each token attends to
    selected_slots: Tensor | None = None  # where those lie in this stage's cache

    def of(self, tokens: slice) -> LayerState:
        return LayerState(**{name: it[tokens] for name, it in vars(self).items() if it is not None})

    @staticmethod
    def joined(parts: Sequence[LayerState]) -> LayerState:
        names = [name for name, it in vars(parts[0]).items() if it is not None]
        return LayerState(
            **{name: torch.cat([getattr(it, name) for it in parts]) for name in names}
        )
