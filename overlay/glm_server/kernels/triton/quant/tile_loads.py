"""Loads each thread's part of a packed tile, and hands it to the type's decoder."""

import triton
import triton.language as tl

from glm_server.kernels.triton.runtime.primitives import interleave


@triton.constexpr_function
def _words_before(widths: tuple[int, ...], field: int) -> int:
    return 4 * sum(widths[:field])


@triton.jit
def _one_word(start: tl.tensor, offset: tl.tensor) -> tl.tensor:
    # Wider loads would hand a thread its neighbour's word.
    return tl.load(tl.max_contiguous(start + offset, 1)).to(tl.uint32, bitcast=True)[:, None, None]


@triton.jit
def _words(
    start: tl.tensor, WIDE: tl.constexpr, LOADS: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    if LOADS == 1:
        words = tl.load(start[:, None] + tl.arange(0, WIDE)[None, :])
        return words.to(tl.uint32, bitcast=True).reshape(start.shape[0], 1, WIDE)
    else:
        even = _words(start, WIDE, LOADS // 2, 2 * GAP)
        return interleave(even, _words(start + GAP, WIDE, LOADS // 2, 2 * GAP))


@triton.jit
def _field(start: tl.tensor, lane: tl.tensor, half: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[threads, 2 rows, words]. The decoder must mask a field that is narrower than a word."""
    if WIDTH >= 32:
        count: tl.constexpr = WIDTH // 16
        wide: tl.constexpr = 2 if count == 2 else 4
        words = _words(start + (half * (32 * count) + lane * wide), wide, count // wide, 32 * wide)
    else:
        if WIDTH == 16:
            word = _one_word(start, half * 32 + lane)
        elif WIDTH == 8:
            word = _one_word(start, lane) >> (half * 8).to(tl.uint32)[:, None, None]
        elif WIDTH == 4:
            word = _one_word(start, half * 8 + (lane >> 2))
        else:
            word = _one_word(start, lane >> 2)
        words = interleave(word, word >> 16)
    return words.reshape(lane.shape[0], 2, words.shape[2] // 2)


@triton.jit
def decode(
    strip: tl.tensor,
    lut: tl.tensor,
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
    register_codebook: tl.constexpr = FORMAT.register_codebook
    if register_codebook is not None:
        return FORMAT.decode(fields, register_codebook, DTYPE)
    else:
        return FORMAT.decode(fields, lut, DTYPE)


@triton.jit
def scaled(values: tl.tensor, lut: tl.tensor, matrix: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Applies NVFP4's scale for a whole matrix, which `lut` holds for that type."""
    if FORMAT.register_codebook is not None and lut is not None:
        return values * tl.load(lut + matrix)
    else:
        return values
