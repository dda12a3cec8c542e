"""What the model asks of the ranks that share its layers."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, the same on each. It may overwrite `x`."""


class Alone:
    """One rank with no others: the whole model, or one rank's share of it for a benchmark."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x
