"""The kernels of a mixture of experts. A route is one token's choice of one expert."""

import triton
import triton.language as tl

from glm_server.kernels.triton.matmul.mainloop import input_ids, multiply, thread_ids
from glm_server.kernels.triton.matmul.row_blocks import (
    block_product,
    prefetch_block,
    store_block,
    strip_at,
)
from glm_server.kernels.triton.quant.shared_grid import grid_for
from glm_server.kernels.triton.quant.tile_loads import scaled
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs


@triton.jit
def _routes(order: tl.tensor, start: tl.tensor, count: tl.tensor, place: tl.tensor) -> tl.tuple:
    present = place < count
    return tl.load(order + start + place, present, 0), present


@triton.jit
def experts_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    lut: tl.tensor,
    up: tl.tensor,
    up_lut: tl.tensor,
    batches: tl.tensor,
    order: tl.tensor,
    route_weights: tl.tensor,
    scale: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes a row of `out` for each route. `group_routes` has batched the routes by expert."""
    if lut is not None:
        lut = grid_for(lut, FORMAT, TILE)
    if up_lut is not None:
        up_lut = grid_for(up_lut, UP, TILE)
    await_inputs(OVERLAP)
    blocks: tl.constexpr = (ROWS + TILE.rows - 1) // TILE.rows
    programs: tl.constexpr = (blocks + TILE.blocks - 1) // TILE.blocks
    batch, first = tl.program_id(0) // programs, tl.program_id(0) % programs * TILE.blocks
    record = batches + 3 * batch
    expert, start, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if expert >= 0:
        route, present = _routes(order, start, count, input_ids(TILE, TILE.split)[1])
        inputs = x + (route // ROUTES_PER_INPUT).to(tl.int64) * x_stride, present
        route, present = _routes(order, start, count, tl.arange(0, TILE.tokens)[None, :])
        outputs = out + route.to(tl.int64) * ROWS, present
        factor = None if route_weights is None else tl.load(route_weights + route) * scale
        # Flattening lets the next block's loads start before this block is stored.
        for block in tl.range(TILE.blocks, flatten=TILE.stages > 1):
            # fmt: off
            result = block_product(inputs, expert, first + block, data, lut, FORMAT,
                                   up, up_lut, UP, ROWS, COLUMNS, TILE)
            # fmt: on
            store_block(outputs, result if factor is None else result * factor, first + block, ROWS)


@triton.jit(do_not_specialize=["tokens"])
def gate_and_up_kernel(
    x: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    gate_lut: tl.tensor,
    up: tl.tensor,
    up_lut: tl.tensor,
    shared_out: tl.tensor,
    shared_gate: tl.tensor,
    shared_gate_lut: tl.tensor,
    shared_up: tl.tensor,
    shared_up_lut: tl.tensor,
    expert_ids: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    SHARED_GATE: tl.constexpr,
    SHARED_UP: tl.constexpr,
    ROWS: tl.constexpr,
    SHARED_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first programs run the shared expert on all tokens. Each of the others runs one route."""
    blocks: tl.constexpr = (ROWS + TILE.rows - 1) // TILE.rows
    shared_blocks: tl.constexpr = (SHARED_ROWS + TILE.rows - 1) // TILE.rows
    if gate_lut is not None:
        gate_lut = grid_for(gate_lut, GATE, TILE)
    if up_lut is not None:
        up_lut = grid_for(up_lut, UP, TILE)
    program, zero = tl.program_id(0), tl.full([], 0, tl.int32)
    token, column = input_ids(TILE, TILE.split)[1], tl.arange(0, TILE.tokens)[None, :]
    # fmt: off
    if program >= shared_blocks:
        route, block = (program - shared_blocks) // blocks, (program - shared_blocks) % blocks
        await_inputs(OVERLAP)
        expert = tl.load(expert_ids + route)
        if expert >= 0:
            prefetch_block(gate, expert, block, GATE, ROWS, COLUMNS, TILE, OVERLAP)
            prefetch_block(up, expert, block, UP, ROWS, COLUMNS, TILE, OVERLAP)
            routed = block_product((x + route // CHOICES * x_stride + 0 * token, token == 0),
                                   expert, block, gate, gate_lut, GATE, up, up_lut, UP,
                                   ROWS, COLUMNS, TILE)
            store_block((out + route * ROWS + 0 * column, column == 0), routed, block, ROWS)
    elif SHARED_ROWS > 0:
        prefetch_block(shared_gate, zero, program, SHARED_GATE, SHARED_ROWS, COLUMNS, TILE, OVERLAP)
        prefetch_block(shared_up, zero, program, SHARED_UP, SHARED_ROWS, COLUMNS, TILE, OVERLAP)
        await_inputs(OVERLAP)
        result = block_product((x + token * x_stride, token < tokens), zero, program,
                               shared_gate, shared_gate_lut, SHARED_GATE,
                               shared_up, shared_up_lut, SHARED_UP, SHARED_ROWS, COLUMNS, TILE)
        store_block((shared_out + column * SHARED_ROWS, column < tokens), result, program,
                    SHARED_ROWS)
    # fmt: on


@triton.jit
def down_and_sum_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    lut: tl.tensor,
    expert_ids: tl.tensor,
    route_weights: tl.tensor,
    scale: tl.tensor,
    shared_x: tl.tensor,
    shared: tl.tensor,
    shared_lut: tl.tensor,
    FORMAT: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARED_COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    SHARED_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A few rows of one token's output. Each warp takes a routed expert, then all the shared."""
    height: tl.constexpr = 16 * TILE.repeats
    blocks: tl.constexpr = (ROWS + height - 1) // height
    token, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    repeat, warp, _ = thread_ids(TILE)
    zero = tl.full([], 0, tl.int32)
    if lut is not None:
        lut = grid_for(lut, FORMAT, TILE)
    if SHARED is not None:
        prefetch_block(shared, zero, block, SHARED, ROWS, SHARED_COLUMNS, SHARED_TILE, OVERLAP)
    await_inputs(OVERLAP)
    expert_ids, route_weights = expert_ids + token * CHOICES, route_weights + token * CHOICES
    result = tl.full([TILE.warps, height, TILE.tokens], 0, tl.float32)
    x_warp, place, _ = input_ids(TILE, True)
    for first in range(0, CHOICES, TILE.warps):
        expert = tl.maximum(tl.load(expert_ids + first + warp, first + warp < CHOICES, 0), 0)
        strip = strip_at(data, expert, block * TILE.repeats + repeat, FORMAT, ROWS, COLUMNS)
        choice, x_choice = first + tl.arange(0, TILE.warps)[:, None, None], first + x_warp
        chosen = tl.load(expert_ids + choice, choice < CHOICES, -1)
        weight = tl.load(route_weights + choice, choice < CHOICES) * scale
        weight = scaled(weight, lut, tl.maximum(chosen, 0), FORMAT)
        inputs = x + (token * CHOICES + x_choice) * COLUMNS
        present = (tl.load(expert_ids + x_choice, x_choice < CHOICES, -1) >= 0) & (place == 0)
        product = multiply(inputs, present, strip, lut, FORMAT, strip, None, None, COLUMNS, TILE)
        # An absent route reads matrix 0, which in a staging buffer may hold any bytes.
        result += tl.where(chosen >= 0, weight * product, 0.0)
    if SHARED is not None:
        own = strip_at(shared, zero, block * TILE.repeats + repeat, SHARED, ROWS, SHARED_COLUMNS)
        shared_x += token * SHARED_COLUMNS + 0 * place
        # fmt: off
        common = multiply(shared_x, place == 0, own, shared_lut, SHARED, own, None, None,
                          SHARED_COLUMNS, SHARED_TILE)
        # fmt: on
        result += scaled(common, shared_lut, zero, SHARED)
    result = tl.sum(tl.sum(result, 2), 0)
    rows = block * height + tl.arange(0, height)
    tl.store(out + token * ROWS + rows, result.to(out.dtype.element_ty), rows < ROWS)


@triton.jit
def sum_routes_kernel(
    routes: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    expert_ids: tl.tensor,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.full([WIDTH], 0, tl.float32)
    for choice in tl.static_range(CHOICES):
        route = token * CHOICES + choice
        chosen = tl.load(expert_ids + route) >= 0
        total += tl.load(routes + route * ROWS + rows, chosen & (rows < ROWS), 0.0).to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * ROWS + rows, rows < ROWS, 0.0).to(tl.float32)
    tl.store(out + token * ROWS + rows, total.to(out.dtype.element_ty), rows < ROWS)
