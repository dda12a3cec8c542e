"""One pass through the model: its tokens, where their caches are, and what the layers hand on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor


class Cache(Protocol):
    """`kernels.caches` has the layouts."""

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
    is_prefill: bool = False  # and so in no CUDA graph

    def of(self, tokens: slice) -> Step:
        own = {name: getattr(self, name)[tokens] for name in ("positions", "slots", "requests")}
        return replace(self, **own)


@dataclass(frozen=True)
class Stream:
    """The residual stream is `hidden + residual`. The next norm adds them, in the same kernel."""

    hidden: Tensor
    residual: Tensor | None = None
    selection: Tensor | None = None  # the positions that each token attends to
    selected_slots: Tensor | None = None  # where those lie in this stage's cache

    def of(self, tokens: slice) -> Stream:
        return Stream(**{name: it[tokens] for name, it in vars(self).items() if it is not None})

    @staticmethod
    def joined(parts: Sequence[Stream]) -> Stream:
        names = [name for name, it in vars(parts[0]).items() if it is not None]
        return Stream(**{name: torch.cat([getattr(it, name) for it in parts]) for name in names})
