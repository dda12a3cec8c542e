"""A block of a matrix's rows times a batch of tokens: the unit of work of every matmul kernel."""

import triton
import triton.language as tl

from glm_server.kernels.triton.matmul.mainloop import add_warps, multiply, thread_ids
from glm_server.kernels.triton.quant.tile_loads import scaled
from glm_server.kernels.triton.runtime.dependent_launch import prefetch_to_l2


@triton.jit
def strip_at(
    data: tl.tensor,
    matrix: tl.tensor,
    index: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Where the `index`-th 16 rows start. An index past the end gives the last strip."""
    strips: tl.constexpr = (ROWS + 15) // 16
    words: tl.constexpr = (COLUMNS + 255) // 256 * FORMAT.tile_words
    return data + (matrix.to(tl.int64) * strips + tl.minimum(index, strips - 1)) * words


@triton.jit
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
    """Prefetches the first TILE.ahead KiB of each of the block's strips."""
    if OVERLAP and TILE.ahead > 0:
        words: tl.constexpr = min(
            (COLUMNS // TILE.split_k + 255) // 256 * FORMAT.tile_words, TILE.ahead * 256
        )
        for i in tl.static_range(TILE.rows // 16):
            strip = strip_at(data, matrix, block * (TILE.rows // 16) + i, FORMAT, ROWS, COLUMNS)
            prefetch_to_l2(strip, words)


@triton.jit
def block_product(
    inputs: tl.tuple,
    matrix: tl.tensor,
    block: tl.tensor,
    data: tl.tensor,
    lut: tl.tensor,
    FORMAT: tl.constexpr,
    up: tl.tensor,
    up_lut: tl.tensor,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, tokens]. `inputs` are pointers to rows, and which of them exist.

    If `up` is given, `data` is the gate, and the result is silu(gate x) * up x.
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
        lut,
        FORMAT,
        up_strip,
        up_lut,
        UP,
        COLUMNS // TILE.split_k,
        TILE,
    )
    if TILE.split:
        result = add_warps(result)
    if UP is not None:
        result = result.reshape(result.shape[0], 2, 16 * TILE.repeats, TILE.tokens)
        gates, ups = tl.split(result.permute(0, 2, 3, 1))
        gates = scaled(gates, lut, matrix, FORMAT)
        result = gates * tl.sigmoid(gates) * scaled(ups, up_lut, matrix, UP)
    else:
        result = scaled(result, lut, matrix, FORMAT)
    return result.reshape(TILE.rows, TILE.tokens)


@triton.jit
def store_block(outputs: tl.tuple, result: tl.tensor, block: tl.tensor, ROWS: tl.constexpr) -> None:
    """`outputs` are pointers to each token's row, and which of them exist."""
    out, present = outputs
    rows = block * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(out + rows, result.to(out.dtype.element_ty), present & (rows < ROWS))
