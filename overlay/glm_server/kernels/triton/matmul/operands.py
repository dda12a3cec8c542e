"""Checks a matmul's operands, and turns its matrices into a kernel's arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.quant.formats import Format, codebook, format_of
from glm_server.kernels.triton.runtime.launch import rows_of, target_of


def checked(x: Tensor, *parts: PackedMatrix) -> Tensor:
    if any(part.columns != x.shape[-1] for part in parts):
        raise ValueError(f"{x.shape[-1]} inputs for columns {[part.columns for part in parts]}")
    if x.dtype == torch.float32 and not target_of(x.device).interpreted:
        raise ValueError("compiled matmuls take bf16 or fp16 activations, not fp32")
    return rows_of(x)


def check_widths(gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix) -> None:
    if not (gate.rows == up.rows == down.columns and gate.stack == up.stack == down.stack):
        shapes = [(part.stack, part.rows, part.columns) for part in (gate, up, down)]
        raise ValueError(f"gate, up and down do not fit together: {shapes}")


def one_or_two(parts: Sequence[PackedMatrix]) -> tuple[PackedMatrix, PackedMatrix | None]:
    return parts[0], parts[1] if len(parts) > 1 else None


def format_or_none(part: PackedMatrix | None) -> Format | None:
    return format_of(part.quant) if part else None


def pointers(
    part: PackedMatrix | None, wide_grid: bool = False
) -> tuple[Tensor | None, Tensor | None]:
    """The weights, and their book: a codebook, or for NVFP4 each matrix's scale."""
    if part and part.scales is not None:
        return part.data, part.scales
    return (part.data, codebook(part.quant, part.data.device, wide_grid)) if part else (None, None)
