"""One pass through the model: its tokens, where their caches are, and what the layers hand on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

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


@dataclass(frozen=True)
class Stream:
    """The residual stream is `hidden + residual`. The next norm adds them, in the same kernel."""

    hidden: Tensor
    residual: Tensor | None = None
    selection: Tensor | None = None  # the positions that each token attends to
    selected_slots: Tensor | None = None  # where those lie in this stage's cache
