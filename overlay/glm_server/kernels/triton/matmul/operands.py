"""Checks a matmul's operands, and turns its matrices into a kernel's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.quant.formats import Format, format_of
from glm_server.kernels.triton.runtime.launch import contiguous_rows, require_bf16


def checked(x: Tensor, *parts: PackedMatrix) -> Tensor:
    if any(part.columns != x.shape[-1] for part in parts):
        raise ValueError(f"{x.shape[-1]} inputs for columns {[part.columns for part in parts]}")
    require_bf16(x)
    return contiguous_rows(x)


def check_widths(gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix) -> None:
    if not (gate.rows == up.rows == down.columns and gate.stack == up.stack == down.stack):
        shapes = [(part.stack, part.rows, part.columns) for part in (gate, up, down)]
        raise ValueError(f"gate, up and down do not fit together: {shapes}")


def one_or_two(parts: Sequence[PackedMatrix]) -> tuple[PackedMatrix, PackedMatrix | None]:
    return parts[0], parts[1] if len(parts) > 1 else None


def format_or_none(part: PackedMatrix | None) -> Format | None:
    return format_of(part.quant) if part else None
