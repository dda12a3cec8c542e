"""Packed weights back to floats: whole matrices, or an embedding's rows."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.quant.formats import STEP, format_of, pointers
from glm_server.kernels.triton.quant.tile_loads import decode, scaled
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.planning.kernel_memory import PACKED_ROWS

_STRIPS, _THREADS = 4, 128


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    out = matrix.data.new_empty(matrix.stack, matrix.rows, matrix.columns, dtype=dtype)
    dequantize_into(out, matrix, 0)
    return out


def dequantize_into(out: Tensor, matrix: PackedMatrix, first_row: int) -> None:
    """Fill a contiguous [stack, rows, columns] with the rows from `first_row` on."""
    stack, rows, columns = out.shape
    grid = triton.cdiv(rows, PACKED_ROWS * _STRIPS) * triton.cdiv(columns, STEP), stack
    launch(
        dequantize_kernel,
        grid,
        matrix.data[:, first_row // PACKED_ROWS :],
        pointers(matrix)[1],
        out,
        matrix.data.stride(0),
        rows,
        columns,
        FORMAT=format_of(matrix.quant),
        STRIPS=_STRIPS,
        maxnreg=96 if matrix.quant.name == "IQ2_S" else None,  # or it spills on SM120
    )


def embed(ids: Tensor, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    out = ids.new_empty(len(ids), matrix.columns, dtype=dtype)
    launch(
        embed_kernel,
        (triton.cdiv(len(ids) * triton.cdiv(matrix.columns, 32), _THREADS),),
        *pointers(matrix),
        out,
        ids.contiguous(),
        len(ids),
        matrix.rows,
        matrix.columns,
        FORMAT=format_of(matrix.quant),
        THREADS=_THREADS,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def dequantize_kernel(
    data: tl.tensor,
    lut: tl.tensor,
    out: tl.tensor,
    matrix_words: tl.int64,
    rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    steps = (columns + 127) // 128
    first, step = (tl.program_id(0) // steps).to(tl.int64) * STRIPS, tl.program_id(0) % steps
    matrix = tl.program_id(1).to(tl.int64)
    thread = tl.arange(0, 32 * STRIPS)
    index = tl.minimum(first + thread // 32, (rows - 1) // 16)
    strip = data + matrix * matrix_words + index * ((columns + 255) // 256 * FORMAT.tile_words)
    weights = decode(strip, lut, thread % 32, step + 0 * thread, FORMAT, tl.float32)
    weights = scaled(weights, lut, matrix, FORMAT)
    weights = weights.to(out.dtype.element_ty).reshape(STRIPS, 8, 4, 2, 32)
    weights = weights.permute(0, 3, 1, 2, 4).reshape(16 * STRIPS, 128)
    row = first * 16 + tl.arange(0, 16 * STRIPS)[:, None]
    column = step * 128 + tl.arange(0, 128)[None, :]
    tl.store(
        out + (matrix * rows + row) * columns + column, weights, (row < rows) & (column < columns)
    )


@triton.jit(do_not_specialize=["tokens", "rows"])
def embed_kernel(
    data: tl.tensor,
    lut: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    FORMAT: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread for each group of 32 columns. An id outside the matrix gives zeros."""
    await_inputs(OVERLAP)
    thread = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    groups = (columns + 31) // 32
    token, group = thread // groups, thread % groups
    row = tl.load(ids + token, token < tokens, 0).to(tl.int64)
    known = (row >= 0) & (row < rows)
    row = tl.where(known, row, 0)
    strip = data + row // 16 * ((columns + 255) // 256 * FORMAT.tile_words)
    lane = (row % 8).to(tl.int32) * 4 + group % 4
    upper, lower = tl.split(
        decode(strip, lut, lane, group // 4, FORMAT, tl.float32).permute(0, 2, 1)
    )
    weights = tl.where(known[:, None], tl.where((row % 16 < 8)[:, None], upper, lower), 0.0)
    column = group[:, None] * 32 + tl.arange(0, 32)[None, :]
    inside = (token[:, None] < tokens) & (column < columns)
    tl.store(
        out + token[:, None].to(tl.int64) * columns + column,
        scaled(weights, lut, 0, FORMAT).to(out.dtype.element_ty),
        inside,
    )
