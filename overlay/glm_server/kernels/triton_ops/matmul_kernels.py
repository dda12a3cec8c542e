"""The kernels around the matmul skeleton: they differ in which rows and tokens a program takes."""

import triton
import triton.language as tl

from glm_server.kernels.triton_ops.primitives import inline, narrow, widen
from glm_server.kernels.triton_ops.skeleton import add_warps, input_ids, multiply, thread_ids


@inline
def _strip(
    data: tl.tensor,
    matrix: tl.tensor,
    index: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Where the `index`-th 16 rows start. Past the end it repeats the last, which is not stored."""
    strips: tl.constexpr = (ROWS + 15) // 16
    words: tl.constexpr = (COLUMNS + 255) // 256 * FORMAT.tile_words
    return data + (matrix.to(tl.int64) * strips + tl.minimum(index, strips - 1)) * words


@inline
def _block(
    inputs: tl.tuple,
    outputs: tl.tuple,
    factor: tl.tensor,
    matrix: tl.tensor,
    block: tl.tensor,
    data: tl.tensor,
    book: tl.tensor,
    FORMAT: tl.constexpr,
    up: tl.tensor,
    up_book: tl.tensor,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One block of rows. `inputs` and `outputs` are pointers to rows, and which of them exist.

    With `up`, `data` is its gate.
    """
    repeat, warp, _ = thread_ids(TILE)
    index = block * (TILE.rows // 16) + repeat
    if not TILE.split:
        index += warp * TILE.repeats
    strip = _strip(data, matrix, index, FORMAT, ROWS, COLUMNS)
    up_strip = strip if UP is None else _strip(up, matrix, index, UP, ROWS, COLUMNS)
    result = multiply(
        inputs[0], inputs[1], strip, book, FORMAT, up_strip, up_book, UP, COLUMNS, TILE
    )
    if TILE.split:
        result = add_warps(result)
    if UP is not None:
        result = result.reshape(result.shape[0], 2, 16 * TILE.repeats, TILE.tokens)
        gates, ups = tl.split(result.permute(0, 2, 3, 1))
        result = gates * tl.sigmoid(gates) * ups
    result = result.reshape(TILE.rows, TILE.tokens)
    if factor is not None:
        result *= factor
    out, present = outputs
    rows = block * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    tl.store(out + rows, narrow(result, out.dtype.element_ty), present & (rows < ROWS))


@triton.jit(do_not_specialize=["tokens"])
def dense_kernel(
    x: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    first_book: tl.tensor,
    second: tl.tensor,
    second_book: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    MORE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`second` is MORE_ROWS of output beside those of `first`, or with none the up of its gate."""
    batches = (tokens + TILE.tokens - 1) // TILE.tokens
    block, start = tl.program_id(0) // batches, tl.program_id(0) % batches * TILE.tokens
    token = start + input_ids(TILE, TILE.split)[1]
    inputs = x + token.to(tl.int64) * x_stride, token < tokens
    column = start + tl.arange(0, TILE.tokens)[None, :]
    out, present = out + column.to(tl.int64) * out_stride, column < tokens
    blocks: tl.constexpr = (ROWS + TILE.rows - 1) // TILE.rows
    zero = tl.full([], 0, tl.int32)
    # fmt: off
    if MORE_ROWS == 0:
        _block(inputs, (out, present), None, zero, block, first, first_book, FIRST,
               second, second_book, SECOND, ROWS, COLUMNS, TILE)
    elif block < blocks:
        _block(inputs, (out, present), None, zero, block, first, first_book, FIRST,
               None, None, None, ROWS, COLUMNS, TILE)
    else:
        _block(inputs, (out + ROWS, present), None, zero, block - blocks, second, second_book,
               SECOND, None, None, None, MORE_ROWS, COLUMNS, TILE)
    # fmt: on


@inline
def _routes(order: tl.tensor, start: tl.tensor, count: tl.tensor, place: tl.tensor) -> tl.tuple:
    present = place < count
    route = start + 0 * place if order is None else tl.load(order + start + place, present, 0)
    return route, present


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
) -> None:
    """One row of `out` a route. Without `order` each route is a batch, and `batches` its expert."""
    blocks: tl.constexpr = (ROWS + TILE.rows - 1) // TILE.rows
    programs: tl.constexpr = (blocks + TILE.blocks - 1) // TILE.blocks
    batch, first = tl.program_id(0) // programs, tl.program_id(0) % programs * TILE.blocks
    if order is None:
        expert, start, count = tl.load(batches + batch), batch, 1
    else:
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
            _block(inputs, outputs, factor, expert, first + block, data, book, FORMAT,
                   up, up_book, UP, ROWS, COLUMNS, TILE)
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
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A few rows of one token's output: a warp for each of its experts."""
    height: tl.constexpr = 16 * TILE.repeats
    blocks: tl.constexpr = (ROWS + height - 1) // height
    token, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    repeat, warp, _ = thread_ids(TILE)
    expert_ids, route_weights = expert_ids + token * CHOICES, route_weights + token * CHOICES
    expert = tl.maximum(tl.load(expert_ids + warp, warp < CHOICES, 0), 0)
    strip = _strip(data, expert, block * TILE.repeats + repeat, FORMAT, ROWS, COLUMNS)
    choice = tl.arange(0, TILE.warps)[:, None, None]
    chosen = tl.load(expert_ids + choice, choice < CHOICES, -1) >= 0
    weight = tl.where(chosen, tl.load(route_weights + choice, choice < CHOICES) * scale, 0.0)
    x_choice, place, _ = input_ids(TILE, True)
    x += (token * CHOICES + x_choice) * COLUMNS
    present = (tl.load(expert_ids + x_choice, x_choice < CHOICES, -1) >= 0) & (place == 0)
    result = multiply(x, present, strip, book, FORMAT, strip, None, None, COLUMNS, TILE)
    result = tl.sum(tl.sum(result * weight, 2), 0)
    rows = block * height + tl.arange(0, height)
    tl.store(out + token * ROWS + rows, narrow(result, out.dtype.element_ty), rows < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def sum_routes_kernel(
    routes: tl.tensor,
    out: tl.tensor,
    expert_ids: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    CHOICES: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.full([TOKENS, WIDTH], 0, tl.float32)
    for choice in tl.static_range(CHOICES):
        route = token * CHOICES + choice
        chosen = tl.load(expert_ids + route, token < tokens, -1) >= 0
        total += widen(tl.load(routes + route * ROWS + rows, chosen & (rows < ROWS), 0.0))
    inside = (token < tokens) & (rows < ROWS)
    tl.store(out + token * ROWS + rows, narrow(total, out.dtype.element_ty), inside)
