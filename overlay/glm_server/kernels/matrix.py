"""A stack of quantized matrices on a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from glm_server.checkpoint.quant_types import QuantType


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """Only the implementation that allocated it knows the order of `data`."""

    quant: QuantType
    stack: int
    rows: int
    columns: int
    data: Tensor
    scales: Tensor | None = None  # NVFP4's fp32 factor for each matrix
    is_overwritten: bool = False  # by other means than `fill`

    def __post_init__(self) -> None:
        if self.columns % self.quant.block_weights:
            raise ValueError(f"{self.columns} columns are not whole {self.quant.name} blocks")

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def check_fill(self, first_matrix: int, first_row: int, blocks: Tensor) -> None:
        matrices, rows, row_bytes = blocks.shape
        if (
            blocks.dtype != torch.uint8
            or row_bytes != self.quant.row_bytes(self.columns)
            or not 0 <= first_matrix <= self.stack - matrices
            or not 0 <= first_row <= self.rows - rows
        ):
            raise ValueError(
                f"{blocks.dtype} {list(blocks.shape)} at matrix {first_matrix}, row {first_row} "
                f"is not part of {self.quant.name} {[self.stack, self.rows, self.columns]}"
            )


FeedForward = tuple[PackedMatrix, PackedMatrix, PackedMatrix]  # gate, up and down
