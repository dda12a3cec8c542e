"""Dense layers: which kernels run for a number of tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn.functional import silu

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.matmul import tile_table
from glm_server.kernels.triton.matmul.dense_kernels import (
    dense_kernel,
    merged_per_head_kernel,
    per_head_kernel,
    reduce_split_k_kernel,
)
from glm_server.kernels.triton.matmul.operands import (
    check_widths,
    checked,
    format_or_none,
    one_or_two,
)
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.quant.dequantize import dequantize, dequantize_into
from glm_server.kernels.triton.quant.formats import pointers
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.planning.kernel_memory import MATMUL_SCRATCH_BYTES, PACKED_ROWS


def linear(x: Tensor, parts: Sequence[PackedMatrix]) -> Tensor:
    x = checked(x, *parts)
    out = x.new_empty(len(x), sum(part.rows for part in parts))
    start = 0
    for i in range(0, len(parts), 2):
        pair = parts[i : i + 2]
        rows = sum(part.rows for part in pair)
        if tile := tile_table.for_dense("dense", len(x), pair):
            _dense(x, out[:, start:], pair, tile, gated=False)
        else:
            _through_cublas(x, out[:, start : start + rows], pair)
        start += rows
    return out


def gated_mlp(x: Tensor, gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix) -> Tensor:
    x = checked(x, gate, up)
    check_widths(gate, up, down)
    if tile := tile_table.for_dense("gated", len(x), (gate, up)):
        hidden = x.new_empty(len(x), gate.rows)
        _dense(x, hidden, (gate, up), tile, gated=True)
    else:
        gates, ups = linear(x, (gate, up)).chunk(2, dim=1)
        hidden = silu(gates).mul_(ups)
    return linear(hidden, (down,))


def per_head(x: Tensor, stack: PackedMatrix) -> Tensor:
    (tokens, heads, _), x = x.shape, checked(x, stack)
    out = x.new_empty(tokens, heads, stack.rows)
    if tile := tile_table.for_heads(tokens, stack):
        launch(
            per_head_kernel,
            (triton.cdiv(stack.rows, tile.rows) * triton.cdiv(tokens, tile.tokens), heads),
            *(x, out, *pointers(stack), tokens, *x.stride()[:2]),
            **_options(stack, tile),
        )
    else:
        torch.bmm(x.transpose(0, 1), dequantize(stack, x.dtype).mT, out=out.transpose(0, 1))
    return out


def merged_per_head(parts: Tensor, log_sums: Tensor, stack: PackedMatrix) -> Tensor:
    """`per_head` of the weighted mean of [T, H, splits, columns]. Logs of weights are base 2."""
    (tokens, heads, splits), parts = log_sums.shape, checked(parts, stack)
    out, tile = parts.new_empty(tokens, heads, stack.rows), tile_table.for_merging(splits, stack)
    launch(
        merged_per_head_kernel,
        (triton.cdiv(stack.rows, tile.rows), heads, tokens),
        *(parts, log_sums, out, *pointers(stack), splits),
        **_options(stack, tile),
    )
    return out


def _options(matrix: PackedMatrix, tile: Tile) -> dict[str, object]:
    return {
        "FORMAT": format_or_none(matrix),
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
    } | tile.options


def _dense(x: Tensor, out: Tensor, parts: Sequence[PackedMatrix], tile: Tile, gated: bool) -> None:
    first, second = one_or_two(parts)
    more_rows = 0 if gated or second is None else second.rows
    blocks = triton.cdiv(first.rows, tile.rows) + triton.cdiv(more_rows, tile.rows)
    rows, sums = first.rows + more_rows, out
    if tile.split_k > 1:
        sums = x.new_empty(tile.split_k * len(x), rows, dtype=torch.float32)
    launch(
        dense_kernel,
        (blocks * triton.cdiv(len(x), tile.tokens), tile.split_k),
        *(x, sums, *pointers(first), *pointers(second), len(x), x.stride(0), sums.stride(0)),
        FIRST=format_or_none(first),
        SECOND=format_or_none(second),
        ROWS=first.rows,
        MORE_ROWS=more_rows,
        COLUMNS=first.columns,
        **tile.options,
    )
    if tile.split_k > 1:
        grid, sizes = (triton.cdiv(rows, 512), len(x)), {"ROWS": rows, "SPLIT_K": tile.split_k}
        launch(reduce_split_k_kernel, grid, sums, out, out.stride(0), **sizes, WIDTH=512)


def _through_cublas(x: Tensor, out: Tensor, parts: Sequence[PackedMatrix]) -> None:
    """With many tokens, decoding once into scratch costs less than decoding for each batch."""
    room = MATMUL_SCRATCH_BYTES // (x.shape[1] * x.element_size()) // PACKED_ROWS * PACKED_ROWS
    weights = x.new_empty(min(room, out.shape[1]), x.shape[1])
    done = waiting = 0
    for part in parts:
        for first in range(0, part.rows, room):
            rows = min(room, part.rows - first)
            if waiting + rows > room:
                torch.mm(x, weights[:waiting].T, out=out[:, done : done + waiting])
                done, waiting = done + waiting, 0
            dequantize_into(weights[None, waiting : waiting + rows], part, first)
            waiting += rows
    torch.mm(x, weights[:waiting].T, out=out[:, done:])
