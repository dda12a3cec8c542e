"""A block of a matrix's rows times a batch of tokens: the unit of work of every matmul kernel."""

import triton.language as tl

from glm_server.kernels.triton.matmul.mainloop import add_warps, multiply, scaled, thread_ids
from glm_server.kernels.triton.runtime.dependent_launch import request_words
from glm_server.kernels.triton.runtime.primitives import inline, narrow


@inline
def strip_at(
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
def prefetch_block(
    data: tl.tensor,
    matrix: tl.tensor,
    block: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first TILE.ahead KiB of each of the block's strips."""
    if OVERLAP and TILE.ahead > 0:
        words: tl.constexpr = min(
            (COLUMNS // TILE.shares + 255) // 256 * FORMAT.tile_words, TILE.ahead * 256
        )
        for i in tl.static_range(TILE.rows // 16):
            strip = strip_at(data, matrix, block * (TILE.rows // 16) + i, FORMAT, ROWS, COLUMNS)
            request_words(strip, words)


@inline
def block_product(
    inputs: tl.tuple,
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
) -> tl.tensor:
    """fp32 [rows, tokens]. `inputs` are pointers to rows, and which of them exist.

    With `up`, `data` is its gate.
    """
    repeat, warp, _ = thread_ids(TILE)
    index = block * (TILE.rows // 16) + repeat
    if not TILE.split:
        index += warp * TILE.repeats
    strip = strip_at(data, matrix, index, FORMAT, ROWS, COLUMNS)
    up_strip = strip if UP is None else strip_at(up, matrix, index, UP, ROWS, COLUMNS)
    result = multiply(
        inputs[0],
        inputs[1],
        strip,
        book,
        FORMAT,
        up_strip,
        up_book,
        UP,
        COLUMNS // TILE.shares,
        TILE,
    )
    if TILE.split:
        result = add_warps(result)
    if UP is not None:
        result = result.reshape(result.shape[0], 2, 16 * TILE.repeats, TILE.tokens)
        gates, ups = tl.split(result.permute(0, 2, 3, 1))
        gates = scaled(gates, book, matrix, FORMAT)
        result = gates * tl.sigmoid(gates) * scaled(ups, up_book, matrix, UP)
    else:
        result = scaled(result, book, matrix, FORMAT)
    return result.reshape(TILE.rows, TILE.tokens)


@inline
def store_block(outputs: tl.tuple, result: tl.tensor, block: tl.tensor, ROWS: tl.constexpr) -> None:
    """`outputs` are pointers to each token's row, and which of them exist."""
    out, present = outputs
    rows = block * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(out + rows, narrow(result, out.dtype.element_ty), present & (rows < ROWS))
