"""The kernels of a mixture of experts. A route is one token's choice of one expert."""

import triton
import triton.language as tl

from glm_server.kernels.triton.matmul.mainloop import input_ids, multiply, scaled, thread_ids
from glm_server.kernels.triton.matmul.row_blocks import (
    block_product,
    prefetch_block,
    store_block,
    strip_at,
)
from glm_server.kernels.triton.quant.shared_grid import grid_for
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.primitives import inline, narrow, widen


@inline
def _routes(order: tl.tensor, start: tl.tensor, count: tl.tensor, place: tl.tensor) -> tl.tuple:
    present = place < count
    return tl.load(order + start + place, present, 0), present


@triton.jit
def experts_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    book: tl.tensor,
    up: tl.tensor,
    up_book: tl.tensor,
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
    """One row of `out` a route. A batch is routes of one expert, from `group_routes`."""
    if book is not None:
        book = grid_for(book, FORMAT, TILE)
    if up_book is not None:
        up_book = grid_for(up_book, UP, TILE)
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
        # Flattened, the next block's loads start before this one is stored.
        for block in tl.range(TILE.blocks, flatten=TILE.stages > 1):
            # fmt: off
            result = block_product(inputs, expert, first + block, data, book, FORMAT,
                                   up, up_book, UP, ROWS, COLUMNS, TILE)
            # fmt: on
            store_block(outputs, result if factor is None else result * factor, first + block, ROWS)


@triton.jit(do_not_specialize=["tokens"])
def gate_and_up_kernel(
    x: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    gate_book: tl.tensor,
    up: tl.tensor,
    up_book: tl.tensor,
    shared_out: tl.tensor,
    shared_gate: tl.tensor,
    shared_gate_book: tl.tensor,
    shared_up: tl.tensor,
    shared_up_book: tl.tensor,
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
    """The first programs take the shared expert, for all the tokens; the rest, a route each."""
    blocks: tl.constexpr = (ROWS + TILE.rows - 1) // TILE.rows
    shared_blocks: tl.constexpr = (SHARED_ROWS + TILE.rows - 1) // TILE.rows
    if gate_book is not None:
        gate_book = grid_for(gate_book, GATE, TILE)
    if up_book is not None:
        up_book = grid_for(up_book, UP, TILE)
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
                                   expert, block, gate, gate_book, GATE, up, up_book, UP,
                                   ROWS, COLUMNS, TILE)
            store_block((out + route * ROWS + 0 * column, column == 0), routed, block, ROWS)
    elif SHARED_ROWS > 0:
        prefetch_block(shared_gate, zero, program, SHARED_GATE, SHARED_ROWS, COLUMNS, TILE, OVERLAP)
        prefetch_block(shared_up, zero, program, SHARED_UP, SHARED_ROWS, COLUMNS, TILE, OVERLAP)
        await_inputs(OVERLAP)
        result = block_product((x + token * x_stride, token < tokens), zero, program,
                               shared_gate, shared_gate_book, SHARED_GATE,
                               shared_up, shared_up_book, SHARED_UP, SHARED_ROWS, COLUMNS, TILE)
        store_block((shared_out + column * SHARED_ROWS, column < tokens), result, program,
                    SHARED_ROWS)
    # fmt: on


@triton.jit
def down_and_sum_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    book: tl.tensor,
    expert_ids: tl.tensor,
    route_weights: tl.tensor,
    scale: tl.tensor,
    shared_x: tl.tensor,
    shared: tl.tensor,
    shared_book: tl.tensor,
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
    """A few rows of one token's output: a warp for each of its experts, and all for the shared."""
    height: tl.constexpr = 16 * TILE.repeats
    blocks: tl.constexpr = (ROWS + height - 1) // height
    token, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    repeat, warp, _ = thread_ids(TILE)
    zero = tl.full([], 0, tl.int32)
    if book is not None:
        book = grid_for(book, FORMAT, TILE)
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
        weight = scaled(weight, book, tl.maximum(chosen, 0), FORMAT)
        inputs = x + (token * CHOICES + x_choice) * COLUMNS
        present = (tl.load(expert_ids + x_choice, x_choice < CHOICES, -1) >= 0) & (place == 0)
        product = multiply(inputs, present, strip, book, FORMAT, strip, None, None, COLUMNS, TILE)
        # An absent route reads matrix 0, which in a spare may hold another type's bytes.
        result += tl.where(chosen >= 0, weight * product, 0.0)
    if SHARED is not None:
        own = strip_at(shared, zero, block * TILE.repeats + repeat, SHARED, ROWS, SHARED_COLUMNS)
        shared_x += token * SHARED_COLUMNS + 0 * place
        # fmt: off
        common = multiply(shared_x, place == 0, own, shared_book, SHARED, own, None, None,
                          SHARED_COLUMNS, SHARED_TILE)
        # fmt: on
        result += scaled(common, shared_book, zero, SHARED)
    result = tl.sum(tl.sum(result, 2), 0)
    rows = block * height + tl.arange(0, height)
    tl.store(out + token * ROWS + rows, narrow(result, out.dtype.element_ty), rows < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def sum_routes_kernel(
    routes: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    expert_ids: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.full([TOKENS, WIDTH], 0, tl.float32)
    for choice in tl.static_range(CHOICES):
        route = token * CHOICES + choice
        chosen = tl.load(expert_ids + route, token < tokens, -1) >= 0
        total += widen(tl.load(routes + route * ROWS + rows, chosen & (rows < ROWS), 0.0))
    inside = (token < tokens) & (rows < ROWS)
    if shared is not None:
        total += widen(tl.load(shared + token * ROWS + rows, inside, 0.0))
    tl.store(out + token * ROWS + rows, narrow(total, out.dtype.element_ty), inside)
