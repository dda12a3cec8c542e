"""The loop that every quantized matmul shares: load fields, decode, multiply.

Tensors here have one entry for each thread, in the order [repeat][warp][lane]. Loaded that way,
a thread's words are already its own part of the mma operand, so decoded weights never pass
through shared memory. The dot is batched over warps, which pins a warp to its own rows.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton_ops.primitives import INTERPRETED, dot, inline, weave


@triton.constexpr_function
def _words_before(widths: tuple[int, ...], field: int) -> int:
    return 4 * sum(widths[:field])


@inline
def _one_word(start: tl.tensor, offset: tl.tensor) -> tl.tensor:
    # Wider loads would hand a thread its neighbour's word.
    return tl.load(tl.max_contiguous(start + offset, 1)).to(tl.uint32, bitcast=True)[:, None, None]


@inline
def _words(
    start: tl.tensor, WIDE: tl.constexpr, LOADS: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    if LOADS == 1:
        words = tl.load(start[:, None] + tl.arange(0, WIDE)[None, :])
        return words.to(tl.uint32, bitcast=True).reshape(start.shape[0], 1, WIDE)
    else:
        even = _words(start, WIDE, LOADS // 2, 2 * GAP)
        return weave(even, _words(start + GAP, WIDE, LOADS // 2, 2 * GAP))


@inline
def _field(start: tl.tensor, lane: tl.tensor, half: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[threads, 2 rows, words]. Above a field narrower than a word lie other bits."""
    if WIDTH >= 32:
        count: tl.constexpr = WIDTH // 16
        wide: tl.constexpr = 2 if count == 2 else 4
        words = _words(start + (half * (32 * count) + lane * wide), wide, count // wide, 32 * wide)
    else:
        if WIDTH == 16:
            word = _one_word(start, half * 32 + lane)
        elif WIDTH == 8:
            word = _one_word(start, lane) >> (half * 8).to(tl.uint32)[:, None, None]
        else:
            word = _one_word(start, lane >> 2)
        words = weave(word, word >> 16)
    return words.reshape(lane.shape[0], 2, words.shape[2] // 2)


@inline
def decode(
    strip: tl.tensor,
    book: tl.tensor,
    lane: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Each thread's [2 rows, 32] weights in a step of 128 columns. `strip` starts its 16 rows."""
    tile = strip + (step >> 1) * FORMAT.tile_words
    fields = ()
    for i in tl.static_range(len(FORMAT.widths)):
        start = tile + _words_before(FORMAT.widths, i)
        fields = fields + (_field(start, lane, step & 1, FORMAT.widths[i]),)  # noqa: RUF005
    if FORMAT.listed is not None:
        return FORMAT.decode(fields, FORMAT.listed, DTYPE)
    else:
        return FORMAT.decode(fields, book, DTYPE)


@inline
def _operand(
    strip: tl.tensor,
    book: tl.tensor,
    lane: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """[warps, rows, 128], with columns in the order of `operand_columns`."""
    weights = decode(strip, book, lane, step, FORMAT, DTYPE)
    if not INTERPRETED:
        # Triton gives a thread 8 columns in a row, and 16-byte loads of x, only if the operand
        # depends on a load of bytes. The assembler drops this one.
        unused = tl.load(strip.to(tl.pointer_type(tl.uint8)) + 2 * lane)[:, None, None]
        weights = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r", [weights, unused], weights.dtype, True, 2
        )
    repeats: tl.constexpr = lane.shape[0] // (32 * WARPS)
    weights = weights.reshape(repeats, WARPS, 8, 4, 2, 4, 8).permute(1, 0, 4, 2, 5, 3, 6)
    return weights.reshape(WARPS, 16 * repeats, 128)


@inline
def operand_columns() -> tl.tensor:
    """mma deals columns to threads in runs of 8; this order deals each thread one whole group."""
    k = tl.arange(0, 128)
    return k // 8 % 4 * 32 + k // 32 * 8 + k % 8


@inline
def thread_ids(WARPS: tl.constexpr, REPEATS: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, REPEATS * WARPS * 32)
    return thread // (32 * WARPS), thread // 32 % WARPS, thread % 32


@inline
def multiply(
    x: tl.tensor,
    present: tl.tensor,
    strip: tl.tensor,
    book: tl.tensor,
    FORMAT: tl.constexpr,
    other_strip: tl.tensor,
    other_book: tl.tensor,
    OTHER_FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """[warps, rows, tokens] products with one matrix or two. `x` is [1 or warps, 1, tokens].

    With TILE.split the warps take turns along the columns, and the caller adds them up.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    turns: tl.constexpr = TILE.warps if TILE.split else 1
    steps: tl.constexpr = (COLUMNS + 127) // 128
    _, warp, lane = thread_ids(TILE.warps, TILE.repeats)
    columns = tl.arange(0, turns)[:, None, None] * 128 + operand_columns()[None, :, None]
    total = tl.full([TILE.warps, 16 * TILE.repeats, TILE.tokens], 0, tl.float32)
    other_total = total
    for first in tl.range(0, steps, turns, num_stages=TILE.stages, loop_unroll_factor=TILE.unroll):
        step = first + warp % turns
        inside = present
        if COLUMNS % (128 * turns):
            step = tl.minimum(step, steps - 1)
            inside = present & (first * 128 + columns < COLUMNS)
        inputs = tl.load(x + (first * 128 + columns), inside, 0.0)
        inputs = inputs.broadcast_to(TILE.warps, 128, TILE.tokens)
        total = dot(_operand(strip, book, lane, step, FORMAT, dtype, TILE.warps), inputs, total)
        if OTHER_FORMAT is not None:
            weights = _operand(other_strip, other_book, lane, step, OTHER_FORMAT, dtype, TILE.warps)
            other_total = dot(weights, inputs, other_total)
    return total, other_total
