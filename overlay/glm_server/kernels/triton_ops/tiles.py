"""Which tile each matmul uses. Nothing is tuned while serving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton_ops.launch import target_of


@dataclass(frozen=True)
class Tile:
    """A constexpr argument of the matmul kernels."""

    tokens: int
    warps: int
    repeats: int  # a warp takes 16 rows this many times
    split: bool  # the warps share out the columns, not the rows
    stages: int
    unroll: int = 1
    xorder: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.repeats * (1 if self.split else self.warps)

    @property
    def options(self) -> dict[str, Any]:
        return {"TILE": self, "num_warps": self.warps, "num_stages": self.stages}

    def __repr__(self) -> str:
        kind = "k" if self.split else "m"
        return f"n{self.tokens}{kind}{self.warps}r{self.repeats}s{self.stages}u{self.unroll}x{self.xorder}"


TABLE = {
    "dense": [(8, Tile(8, 8, 1, True, 1)), (64, Tile(32, 4, 1, False, 2))],
    "gated": [(8, Tile(8, 8, 1, True, 1)), (64, Tile(32, 4, 1, False, 2))],
    "route_up": [(8, Tile(8, 8, 1, True, 1))],
    "route_down": [(8, Tile(8, 8, 1, False, 1))],
    "group_up": [(4, Tile(8, 4, 1, False, 2)), (1 << 30, Tile(32, 4, 2, False, 2))],
    "group_down": [(4, Tile(8, 4, 1, False, 2)), (1 << 30, Tile(32, 4, 2, False, 2))],
}
_INTERPRETER = {
    "dense": [(8, Tile(8, 2, 32, True, 1)), (1 << 30, Tile(256, 16, 2, False, 1))],
    "gated": [(8, Tile(8, 2, 16, True, 1)), (1 << 30, Tile(256, 16, 1, False, 1))],
    "route_up": [(2, Tile(8, 2, 16, True, 1))],
    "route_down": [(2, Tile(8, 8, 16, False, 1))],
    "group_up": [(1 << 30, Tile(128, 8, 2, False, 1))],
    "group_down": [(1 << 30, Tile(128, 8, 2, False, 1))],
}


def choose(work: str, x: Tensor, tokens: int, parts: Sequence[PackedMatrix]) -> Tile | None:
    table = _INTERPRETER if target_of(x.device).interpreted else TABLE
    return next((tile for most, tile in table[work] if tokens <= most), None)


def for_down_and_sum(x: Tensor, down: PackedMatrix, choices: int) -> Tile:
    return replace(choose("route_down", x, len(x), (down,)), warps=triton.next_power_of_2(choices))


def for_groups(x, load, gate, up, down):
    return choose("group_up", x, load, (gate, up)), choose("group_down", x, load, (down,))
