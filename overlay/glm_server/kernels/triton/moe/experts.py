"""A mixture of experts: which kernels run for a number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import triton
from torch import Tensor

from glm_server.kernels.matrix import FeedForward, PackedMatrix
from glm_server.kernels.triton.matmul import tile_table
from glm_server.kernels.triton.matmul.dense import gated_mlp
from glm_server.kernels.triton.matmul.operands import (
    check_widths,
    checked,
    format_or_none,
    one_or_two,
)
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.moe.experts_kernels import (
    down_and_sum_kernel,
    experts_kernel,
    gate_and_up_kernel,
    sum_routes_kernel,
)
from glm_server.kernels.triton.moe.route_groups import group_routes
from glm_server.kernels.triton.quant.formats import pointers
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.planning.kernel_memory import MATMUL_SCRATCH_BYTES

_Routes = tuple[Tensor, Tensor, float]  # ids, weights and a scale
_SUMMED_ROWS = 1024


def experts(
    x: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    expert_ids: Tensor,
    expert_weights: Tensor,
    scale: float,
    shared: FeedForward | None = None,
) -> Tensor:
    x = checked(x, gate, up, *(shared or ())[:2])
    check_widths(gate, up, down)
    out = x.new_empty(len(x), down.rows)
    ids, weights = expert_ids.contiguous(), expert_weights.contiguous()
    token_bytes = ids.shape[1] * (gate.rows + down.rows) * x.element_size()
    step = max(16, MATMUL_SCRATCH_BYTES // token_bytes // 16 * 16)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        run = _per_route if tile_table.runs_per_route(x[part], ids.shape[1]) else _grouped_by_expert
        run(x[part], out[part], (gate, up, down), shared, (ids[part], weights[part], float(scale)))
    return out


def _per_route(
    x: Tensor, out: Tensor, routed: FeedForward, shared: FeedForward | None, routes: _Routes
) -> None:
    """Two launches, which also run the shared expert."""
    (gate, up, down), ids = routed, routes[0]
    shared_gate, shared_up, shared_down = shared or (None, None, None)
    (tokens, choices), width = ids.shape, shared[0].rows if shared else 0
    hidden = x.new_empty(ids.numel(), gate.rows)
    shared_hidden = x.new_empty(tokens, width) if shared else None
    tile = tile_table.for_experts("route_up", ids.numel(), (gate, up), (shared or ())[:2])
    launch(
        gate_and_up_kernel,
        (triton.cdiv(width, tile.rows) + ids.numel() * triton.cdiv(gate.rows, tile.rows),),
        *(x, hidden, *pointers(gate, tile.wide_grid), *pointers(up, tile.wide_grid)),
        *(shared_hidden, *pointers(shared_gate), *pointers(shared_up), ids, tokens, x.stride(0)),
        GATE=format_or_none(gate),
        UP=format_or_none(up),
        SHARED_GATE=format_or_none(shared_gate),
        SHARED_UP=format_or_none(shared_up),
        ROWS=gate.rows,
        SHARED_ROWS=width,
        COLUMNS=gate.columns,
        CHOICES=choices,
        **tile.options,
    )
    tile = tile_table.for_experts("route_down", ids.numel(), (down,), (shared or ())[2:])
    tile = replace(tile, warps=triton.next_power_of_2(choices) if choices <= 16 else 8)
    launch(
        down_and_sum_kernel,
        (tokens * triton.cdiv(down.rows, 16 * tile.repeats),),
        *(
            hidden,
            out,
            *pointers(down, tile.wide_grid),
            *routes,
            shared_hidden,
            *pointers(shared_down),
        ),
        FORMAT=format_or_none(down),
        SHARED=format_or_none(shared_down),
        ROWS=down.rows,
        COLUMNS=down.columns,
        SHARED_COLUMNS=width,
        CHOICES=choices,
        **tile.options,
        SHARED_TILE=replace(tile, split=True, unroll=1),
    )


def _grouped_by_expert(
    x: Tensor, out: Tensor, routed: FeedForward, shared: FeedForward | None, routes: _Routes
) -> None:
    (gate, up, down), (ids, weights, scale) = routed, routes
    up_tile = tile_table.for_experts("group_up", ids.numel(), (gate, up))
    down_tile = tile_table.for_experts("group_down", ids.numel(), (down,))
    if down_tile.tokens != up_tile.tokens:  # both use the same batches of routes
        down_tile = replace(down_tile, tokens=up_tile.tokens)
        down_tile = tile_table.fitted(down_tile, "group_down", (down,))
    if up_tile.tokens > 32:
        down_tile = replace(down_tile, registers=255)
    groups = group_routes(ids, gate.stack, up_tile.tokens)
    shared_out = gated_mlp(x, *shared) if shared else None
    hidden, outputs = x.new_empty(ids.numel(), gate.rows), x.new_empty(ids.numel(), down.rows)
    _grouped(x, hidden, (gate, up), groups, None, scale, up_tile)
    _grouped(hidden, outputs, (down,), groups, weights, scale, down_tile)
    launch(
        sum_routes_kernel,
        (len(x), triton.cdiv(down.rows, _SUMMED_ROWS)),
        *(outputs, shared_out, out, ids),
        ROWS=down.rows,
        CHOICES=ids.shape[1],
        WIDTH=_SUMMED_ROWS,
    )


def _grouped(
    x: Tensor,
    out: Tensor,
    parts: Sequence[PackedMatrix],
    groups: tuple[Tensor, Tensor],
    weights: Tensor | None,
    scale: float,
    tile: Tile,
) -> None:
    first, second = one_or_two(parts)
    launch(
        experts_kernel,
        (len(groups[0]) * triton.cdiv(first.rows, tile.rows * tile.blocks),),
        *(x, out, *pointers(first, tile.wide_grid), *pointers(second, tile.wide_grid)),
        *(*groups, weights, scale, x.stride(0)),
        FORMAT=format_or_none(first),
        UP=format_or_none(second),
        ROWS=first.rows,
        COLUMNS=first.columns,
        ROUTES_PER_INPUT=len(out) // len(x),
        **tile.options,
    )
