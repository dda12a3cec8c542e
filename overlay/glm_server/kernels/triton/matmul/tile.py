"""How a matmul is cut into programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glm_server.kernels.triton.quant.formats import STEP, Format


@dataclass(frozen=True)
class Tile:
    """A constexpr argument of the matmul kernels."""

    tokens: int
    warps: int
    split: bool = False  # the warps divide the columns among them, not the rows
    repeats: int = 1  # strips of 16 rows for each warp
    stages: int = 1  # 1 loads straight into registers; more copy ahead into shared memory
    unroll: int = 1
    blocks: int = 1  # blocks of rows that one program of grouped experts works through
    registers: int = 255  # without a limit, ptxas picks a lower one and spills
    ahead: int = 0  # KiB of each strip to prefetch into L2 as a program starts
    split_k: int = 1  # programs that divide a dense layer's columns; a second launch sums them
    wide_grid: bool = False  # look IQ2 and IQ3 points up as bf16, not as bytes
    shared_grid: bool = False  # look IQ1 to IQ3 points up in shared memory, not in L1

    @property
    def rows(self) -> int:
        return 16 * self.repeats * (1 if self.split else self.warps)

    @property
    def options(self) -> dict[str, Any]:
        return {
            "TILE": self,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": min(self.registers, 2048 // self.warps),
        }

    def staged_bytes(self, formats: Sequence[Format]) -> int:
        """Shared memory for copying ahead. A thread copies at least a word of a field."""
        thread = sum(max(4, width // 4) for each in formats for width in each.widths)
        inputs = 2 * STEP * self.tokens * (self.warps if self.split else 1)
        return (self.stages - 1) * (32 * self.warps * self.repeats * thread + inputs)

    def __repr__(self) -> str:
        counts = {"r": self.repeats, "s": self.stages, "u": self.unroll, "b": self.blocks}
        counts["c"] = self.split_k
        extras = "".join(f"{letter}{count}" for letter, count in counts.items() if count > 1)
        extras += (
            f"a{self.ahead}" * (self.ahead > 0) + "w" * self.wide_grid + "g" * self.shared_grid
        )
        limit = f"x{self.registers}" if self.registers != 255 else ""
        return f"n{self.tokens}{'k' if self.split else 'm'}{self.warps}{extras}{limit}"
