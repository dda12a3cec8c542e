"""The kernels of dense layers."""

import triton
import triton.language as tl

from glm_server.kernels.triton.matmul.mainloop import input_ids
from glm_server.kernels.triton.matmul.row_blocks import block_product, prefetch_block, store_block
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs


@triton.jit(do_not_specialize=["tokens"])
def dense_kernel(
    x: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    first_lut: tl.tensor,
    second: tl.tensor,
    second_lut: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    MORE_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`second` adds MORE_ROWS of output. If MORE_ROWS is 0, `first` is gate and `second` up."""
    if TILE.split_k > 1:
        split, tiles = tl.program_id(1), COLUMNS // 256 // TILE.split_k
        x, out = x + split * (tiles * 256), out + split * tokens * out_stride
        first += split * (tiles * FIRST.tile_words)
        if SECOND is not None:
            second += split * (tiles * SECOND.tile_words)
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
        prefetch_block(first, zero, block, FIRST, ROWS, COLUMNS, TILE, OVERLAP)
        if SECOND is not None:
            prefetch_block(second, zero, block, SECOND, ROWS, COLUMNS, TILE, OVERLAP)
        await_inputs(OVERLAP)
        result = block_product(inputs, zero, block, first, first_lut, FIRST,
                               second, second_lut, SECOND, ROWS, COLUMNS, TILE)
        store_block((out, present), result, block, ROWS)
    elif block < blocks:
        prefetch_block(first, zero, block, FIRST, ROWS, COLUMNS, TILE, OVERLAP)
        await_inputs(OVERLAP)
        result = block_product(inputs, zero, block, first, first_lut, FIRST,
                               None, None, None, ROWS, COLUMNS, TILE)
        store_block((out, present), result, block, ROWS)
    else:
        prefetch_block(second, zero, block - blocks, SECOND, MORE_ROWS, COLUMNS, TILE, OVERLAP)
        await_inputs(OVERLAP)
        result = block_product(inputs, zero, block - blocks, second, second_lut, SECOND,
                               None, None, None, MORE_ROWS, COLUMNS, TILE)
        store_block((out + ROWS, present), result, block - blocks, MORE_ROWS)
    # fmt: on


@triton.jit
def reduce_split_k_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token, row = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    total = tl.full([WIDTH], 0, tl.float32)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(parts + (split * tl.num_programs(1) + token) * ROWS + row, row < ROWS, 0.0)
    tl.store(out + token * out_stride + row, total.to(out.dtype.element_ty), row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def per_head_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    lut: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batches = (tokens + TILE.tokens - 1) // TILE.tokens
    block, start = tl.program_id(0) // batches, tl.program_id(0) % batches * TILE.tokens
    head, token = tl.program_id(1), start + input_ids(TILE, TILE.split)[1]
    prefetch_block(data, head, block, FORMAT, ROWS, COLUMNS, TILE, OVERLAP)
    await_inputs(OVERLAP)
    inputs = x + head * head_stride + token.to(tl.int64) * token_stride, token < tokens
    result = block_product(
        inputs, head, block, data, lut, FORMAT, None, None, None, ROWS, COLUMNS, TILE
    )
    column = start + tl.arange(0, TILE.tokens)[None, :]
    out += (column.to(tl.int64) * tl.num_programs(1) + head) * ROWS
    store_block((out, column < tokens), result, block, ROWS)


@triton.jit(do_not_specialize=["splits"])
def merged_per_head_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    lut: tl.tensor,
    splits: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attention's splits take the place of tokens in the matmul, and are merged after it."""
    block, head = tl.program_id(0), tl.program_id(1)
    prefetch_block(data, head, block, FORMAT, ROWS, COLUMNS, TILE, OVERLAP)
    await_inputs(OVERLAP)
    place, split = tl.program_id(2) * tl.num_programs(1) + head, tl.arange(0, TILE.tokens)[None, :]
    log_sum = tl.load(log_sums + place * splits + split, split < splits, float("-inf"))
    part = input_ids(TILE, TILE.split)[1]
    inputs = parts + (place * splits + part) * COLUMNS, part < splits
    result = block_product(
        inputs, head, block, data, lut, FORMAT, None, None, None, ROWS, COLUMNS, TILE
    )
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(result * weights, 1, keep_dims=True) / tl.sum(weights)
    store_block((out + place * ROWS, True), merged, block, ROWS)
