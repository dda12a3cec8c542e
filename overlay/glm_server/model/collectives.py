"""The collectives that the model needs among its tensor-parallel ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

Wait = Callable[[], object]


class Collectives(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, the same on each. It may overwrite `x`."""

    def start_all_reduce(self, x: Tensor) -> Wait:
        """Starts summing `x` in place, asynchronously. Call the result before reading `x`."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""

    def all_to_all(self, x: Tensor) -> Tensor:
        """Rank n is sent `x[n]`. Returns what each rank sent here, stacked."""


@dataclass(frozen=True)
class SingleRank:
    """Collectives that communicate nothing. A benchmark sets `size` to time one rank alone."""

    size: int = 1
    rank: int = 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def start_all_reduce(self, x: Tensor) -> Wait:
        return lambda: None

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)

    def all_to_all(self, x: Tensor) -> Tensor:
        return x
