"""Dense layers and experts: which kernels run for a number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor
from torch.nn.functional import silu

from glm_server.checkpoint.quant_types import MATMUL_SCRATCH_BYTES, PACKED_ROWS
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton_ops import tile_table
from glm_server.kernels.triton_ops.formats import Format, codebook, format_of
from glm_server.kernels.triton_ops.launch import launch, rows_of, target_of
from glm_server.kernels.triton_ops.matmul_kernels import (
    dense_kernel,
    down_and_sum_kernel,
    experts_kernel,
    sum_routes_kernel,
)
from glm_server.kernels.triton_ops.routing import group_routes
from glm_server.kernels.triton_ops.tile import Tile
from glm_server.kernels.triton_ops.unpack import dequantize_into


def linear(x: Tensor, parts: Sequence[PackedMatrix]) -> Tensor:
    x = _checked(x, *parts)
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
    x = _checked(x, gate, up)
    _check_widths(gate, up, down)
    if tile := tile_table.for_dense("gated", len(x), (gate, up)):
        hidden = x.new_empty(len(x), gate.rows)
        _dense(x, hidden, (gate, up), tile, gated=True)
    else:
        gates, ups = linear(x, (gate, up)).chunk(2, dim=1)
        hidden = silu(gates).mul_(ups)
    return linear(hidden, (down,))


def experts(
    x: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    expert_ids: Tensor,
    expert_weights: Tensor,
    scale: float,
) -> Tensor:
    x = _checked(x, gate, up)
    _check_widths(gate, up, down)
    out = x.new_empty(len(x), down.rows)
    ids, weights = expert_ids.contiguous(), expert_weights.contiguous()
    token_bytes = ids.shape[1] * (gate.rows + down.rows) * x.element_size()
    step = max(16, MATMUL_SCRATCH_BYTES // token_bytes // 16 * 16)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        _some_experts(x[part], out[part], gate, up, down, ids[part], weights[part], float(scale))
    return out


def _some_experts(
    x: Tensor,
    out: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    ids: Tensor,
    weights: Tensor,
    scale: float,
) -> None:
    (tokens, choices), routes = ids.shape, ids.numel()
    hidden = x.new_empty(routes, gate.rows)
    if tile_table.takes_routes_singly(x, choices):
        tile = tile_table.for_experts("route_up", routes, (gate, up))
        _routed(x, hidden, (gate, up), (ids.view(-1), None), None, scale, tile)
        tile = tile_table.for_experts("route_down", routes, (down,))
        tile = replace(tile, warps=triton.next_power_of_2(choices))
        launch(
            down_and_sum_kernel,
            (tokens * triton.cdiv(down.rows, 16 * tile.repeats),),
            *(hidden, out, *_pointers(down), ids, weights, scale),
            FORMAT=format_of(down.quant),
            ROWS=down.rows,
            COLUMNS=down.columns,
            CHOICES=choices,
            **tile.options,
        )
        return
    up_tile = tile_table.for_experts("group_up", routes, (gate, up))
    down_tile = tile_table.for_experts("group_down", routes, (down,))
    down_tile = replace(down_tile, tokens=up_tile.tokens)  # they share one sorting
    groups = group_routes(ids, gate.stack, up_tile.tokens)
    outputs = x.new_empty(routes, down.rows)
    _routed(x, hidden, (gate, up), groups, None, scale, up_tile)
    _routed(hidden, outputs, (down,), groups, weights, scale, down_tile)
    some, width = (128, 512) if target_of(x.device).interpreted else (1, 1024)
    launch(
        sum_routes_kernel,
        (triton.cdiv(tokens, some), triton.cdiv(down.rows, width)),
        *(outputs, out, ids, tokens),
        ROWS=down.rows,
        CHOICES=choices,
        TOKENS=some,
        WIDTH=width,
    )


def _routed(
    x: Tensor,
    out: Tensor,
    parts: Sequence[PackedMatrix],
    groups: tuple[Tensor, Tensor | None],
    weights: Tensor | None,
    scale: float,
    tile: Tile,
) -> None:
    first, second = _two(parts)
    launch(
        experts_kernel,
        (len(groups[0]) * triton.cdiv(first.rows, tile.rows * tile.blocks),),
        *(x, out, *_pointers(first), *_pointers(second), *groups, weights, scale, x.stride(0)),
        FORMAT=_format(first),
        UP=_format(second),
        ROWS=first.rows,
        COLUMNS=first.columns,
        ROUTES_PER_INPUT=len(out) // len(x),
        **tile.options,
    )


def _dense(x: Tensor, out: Tensor, parts: Sequence[PackedMatrix], tile: Tile, gated: bool) -> None:
    first, second = _two(parts)
    more_rows = 0 if gated or second is None else second.rows
    blocks = triton.cdiv(first.rows, tile.rows) + triton.cdiv(more_rows, tile.rows)
    launch(
        dense_kernel,
        (blocks * triton.cdiv(len(x), tile.tokens),),
        *(x, out, *_pointers(first), *_pointers(second), len(x), x.stride(0), out.stride(0)),
        FIRST=_format(first),
        SECOND=_format(second),
        ROWS=first.rows,
        MORE_ROWS=more_rows,
        COLUMNS=first.columns,
        **tile.options,
    )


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


def _checked(x: Tensor, *parts: PackedMatrix) -> Tensor:
    if any(part.columns != x.shape[1] for part in parts):
        raise ValueError(f"{x.shape[1]} inputs for columns {[part.columns for part in parts]}")
    if x.dtype == torch.float32 and not target_of(x.device).interpreted:
        raise ValueError("compiled matmuls take bf16 or fp16 activations, not fp32")
    return rows_of(x)


def _check_widths(gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix) -> None:
    if not (gate.rows == up.rows == down.columns and gate.stack == up.stack == down.stack):
        shapes = [(part.stack, part.rows, part.columns) for part in (gate, up, down)]
        raise ValueError(f"gate, up and down do not fit together: {shapes}")


def _two(parts: Sequence[PackedMatrix]) -> tuple[PackedMatrix, PackedMatrix | None]:
    return parts[0], parts[1] if len(parts) > 1 else None


def _format(part: PackedMatrix | None) -> Format | None:
    return format_of(part.quant) if part else None


def _pointers(part: PackedMatrix | None) -> tuple[Tensor | None, Tensor | None]:
    return (part.data, codebook(part.quant, part.data.device)) if part else (None, None)
