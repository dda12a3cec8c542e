"""The loop that every quantized matmul shares: load fields, decode, multiply.

Tensors here have one entry for each thread, in the order [repeat][warp][lane]. Loaded that way,
a thread's words are already its own part of the mma operand, so decoded weights never pass
through shared memory. The dot is batched over warps, which pins a warp to its own rows.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton.runtime.primitives import dot, inline, weave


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
    fields = ()  # type: tl.tuple
    for i in tl.static_range(len(FORMAT.widths)):
        start = tile + _words_before(FORMAT.widths, i)
        fields = fields + (_field(start, lane, step & 1, FORMAT.widths[i]),)  # noqa: RUF005
    listed: tl.constexpr = FORMAT.listed
    if listed is not None:
        return FORMAT.decode(fields, listed, DTYPE)
    else:
        return FORMAT.decode(fields, book, DTYPE)


@inline
def scaled(
    values: tl.tensor, book: tl.tensor, matrix: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """A type whose codebook is in registers may use `book` for a scale of each matrix."""
    if FORMAT.listed is not None and book is not None:
        return values * tl.load(book + matrix)
    else:
        return values


@inline
def thread_ids(TILE: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, TILE.repeats * TILE.warps * 32)
    return thread // (32 * TILE.warps), thread // 32 % TILE.warps, thread % 32


@inline
def _weights_operand(weights: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[threads, 2, 32, matrices] to [warps, matrices * rows, 128].

    Any order of columns will do if both operands share it. Column 32 c + 8 j + 4 p + 2 q + e goes
    to 32 j + 16 q + 4 c + 2 p + e: Triton's lowering then leaves every value in its register.
    """
    matrices: tl.constexpr = weights.shape[3]
    weights = weights.reshape(TILE.repeats, TILE.warps, 8, 4, 2, 4, 2, 2, 2, matrices)
    weights = weights.permute(1, 9, 0, 4, 2, 5, 7, 3, 6, 8)
    return weights.reshape(TILE.warps, matrices * TILE.repeats * 16, 128)


@inline
def input_ids(TILE: tl.constexpr, PRIVATE: tl.constexpr) -> tl.tuple:
    """The warp, token and first column of each 16-byte piece of a step's inputs, as [pieces, 1].

    Without stages each thread loads its own pieces. With them this is the order in shared memory,
    where neighbours share a 32-byte sector: copying half-sectors would double the reads of L2.
    """
    warps: tl.constexpr = TILE.warps if PRIVATE or TILE.stages == 1 else 1
    piece = tl.arange(0, warps * TILE.tokens * 16)[:, None]
    if TILE.stages == 1:
        warp, token = piece // 32 % warps, piece // (128 * warps) * 8 + piece // 4 % 8
        group, run = piece % 4, piece // (32 * warps) % 4
    else:
        warp, token = piece // (16 * TILE.tokens), piece // 16 % TILE.tokens
        group, run = piece // 2 % 4, piece // 8 % 2 * 2 + piece % 2
    return warp, token, group * 32 + run * 8


@inline
def _inputs_operand(pieces: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    warps: tl.constexpr = pieces.shape[0] // (16 * TILE.tokens)
    if TILE.stages == 1:
        pieces = pieces.reshape(TILE.tokens // 8, 4, warps, 8, 4, 2, 2, 2)
        pieces = pieces.permute(2, 1, 6, 4, 5, 7, 0, 3)
    else:
        pieces = pieces.reshape(warps, TILE.tokens, 2, 4, 2, 2, 2, 2)
        pieces = pieces.permute(0, 2, 4, 6, 3, 5, 7, 1)
    return pieces.reshape(warps, 128, TILE.tokens).broadcast_to(TILE.warps, 128, TILE.tokens)


@inline
def multiply(
    x: tl.tensor,
    present: tl.tensor,
    strip: tl.tensor,
    book: tl.tensor,
    FORMAT: tl.constexpr,
    up_strip: tl.tensor,
    up_book: tl.tensor,
    UP: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[warps, matrices * rows, tokens]. `x` points at the row of each piece of `input_ids`.

    With TILE.split the warps take turns along the columns, and the caller adds them up.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    turns: tl.constexpr = TILE.warps if TILE.split else 1
    steps: tl.constexpr = (COLUMNS + 127) // 128
    _, warp, lane = thread_ids(TILE)
    x_warp, _, x_column = input_ids(TILE, x.shape[0] > 16 * TILE.tokens)
    columns = x_warp % turns * 128 + x_column + tl.arange(0, 8)[None, :]
    rows: tl.constexpr = 16 * TILE.repeats * (1 if UP is None else 2)
    total = tl.full([TILE.warps, rows, TILE.tokens], 0, tl.float32)
    for first in tl.range(0, steps, turns, num_stages=TILE.stages, loop_unroll_factor=TILE.unroll):
        step = first + warp % turns
        inside = present
        if COLUMNS % (128 * turns):
            step = tl.minimum(step, steps - 1)
            inside = present & (first * 128 + columns < COLUMNS)
        inputs = _inputs_operand(tl.load(x + (first * 128 + columns), inside, 0.0), TILE)
        weights = decode(strip, book, lane, step, FORMAT, dtype)
        if UP is None:
            weights = weights.reshape(lane.shape[0], 2, 32, 1)
        else:
            weights = tl.join(weights, decode(up_strip, up_book, lane, step, UP, dtype))
        total = dot(_weights_operand(weights, TILE), inputs, total)
    if dtype == tl.bfloat16:
        gains = FORMAT.gain
        if UP is not None:
            gains = tl.where(tl.arange(0, rows)[None, :, None] < rows // 2, FORMAT.gain, UP.gain)
        total *= gains
    return total


@inline
def add_warps(total: tl.tensor) -> tl.tensor:
    """The sum over the first axis. A plain tl.sum meets a bank conflict for every warp."""
    warps: tl.constexpr = total.shape[0]
    if warps == 1:
        return total
    else:
        rows: tl.constexpr = total.shape[1]
        tokens: tl.constexpr = total.shape[2]
        even, odd = tl.split(total.permute(2, 1, 0).reshape(tokens, rows, warps // 2, 2))
        return tl.sum(even + odd, 2).permute(1, 0).reshape(1, rows, tokens)
