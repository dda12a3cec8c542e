"""A small decoder for each ggml type: from the fields of `fields.py` to weights.

Every tensor is [threads, 2 rows, n], where the last axis spans one group of 32 weights.
Values only ever move within that axis, so a decoder compiles to register arithmetic.
Most decoders find each weight's level (a small whole number, exact in 16 bits), then scale it.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton.runtime.primitives import (
    flip_bits,
    fma_pairs,
    from_e4m3,
    inline,
    look_up,
    narrow,
    pick_bytes,
    twice,
    unpair,
    weave,
    widen,
)

GRID_GAIN = 2.0**32
_GRID_GAIN = tl.constexpr(GRID_GAIN)


@triton.constexpr_function
def _half(dtype: tl.dtype) -> tl.dtype:
    """The type that levels are held in."""
    return tl.float16 if dtype == tl.float16 else tl.bfloat16


@triton.constexpr_function
def _whole(dtype: tl.dtype, plus: int = 0, sign: int = 0) -> int:
    """A pair of floats whose last place is worth 1, so that low bits read as a whole number."""
    return ((0x6400 if dtype == tl.float16 else 0x4300) + plus + (sign << 15)) * 0x10001


@triton.constexpr_function
def _mask(bits: int, above: int) -> int:
    return ((1 << bits) - 1 << above) * 0x10001


@inline
def _constant(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.uint32)


@inline
def _rotate(words: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    return (words >> RIGHT) | (words << (32 - RIGHT))


@inline
def _fan(words: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """COUNT copies of each word, each rotated BITS further than the last."""
    for level in tl.static_range(1, 5):
        if COUNT >> level:
            words = weave(words, _rotate(words, BITS * (COUNT >> level)))
    return words


@inline
def _cut(words: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The first COUNT numbers of BITS bits in each word."""
    return _fan(words, COUNT, BITS) & ((1 << BITS) - 1)


@inline
def _stretch(values: tl.tensor) -> tl.tensor:
    """Repeat each value until there is one for each of the group's 16 pairs."""
    for _ in tl.static_range(4):
        if values.shape[2] < 16:
            values = weave(values, values)
    return values


@inline
def _number(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int32, bitcast=True).to(tl.float32)


@inline
def _fp16(words: tl.tensor) -> tl.tensor:
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@inline
def _add(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    one: tl.constexpr = 0x3C003C00 if tl.float16 == DTYPE else 0x3F803F80
    return fma_pairs(a, _constant(one), b, _half(DTYPE))


@inline
def _levels(low: tl.tensor, high: tl.tensor, ZERO: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Unsigned codes minus ZERO. `high`, if any, holds their upper bits, already moved up."""
    bits: tl.constexpr = low.shape[2]
    pairs = _constant(_whole(DTYPE))
    pairs = flip_bits(pairs, _fan(low, 16 // bits, bits), _mask(bits, 0))
    if high is not None:
        more: tl.constexpr = high.shape[2]
        pairs = flip_bits(pairs, _fan(high, 16 // more, more), _mask(more, bits))
    return _add(pairs, _constant(_whole(DTYPE, ZERO, 1)), DTYPE)


@inline
def _byte_levels(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """int8 codes. bf16 has room for seven bits, so the sign is subtracted on its own."""
    words = _fan(words, 2, 8)
    rest = flip_bits(_constant(_whole(DTYPE)), words, 0x007F007F)
    sign = flip_bits(_constant(_whole(DTYPE, 0, 1)), words, 0x00800080)
    return _add(rest, sign, DTYPE)


@triton.constexpr_function
def _four_bytes(values: bytes, first: int) -> int:
    return int.from_bytes(values[first : first + 4], "little")


@inline
def _listed_levels(words: tl.tensor, BOOK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Nibbles that name one of the 16 int8 values in BOOK, which lives in four registers."""
    picks = _fan(words & 0x77777777, 2, 16)
    halves = _fan(flip_bits(_constant(0x32103210), words >> 1, 0x44444444), 2, 16)
    first = pick_bytes(_constant(_four_bytes(BOOK, 0)), _constant(_four_bytes(BOOK, 4)), picks)
    second = pick_bytes(_constant(_four_bytes(BOOK, 8)), _constant(_four_bytes(BOOK, 12)), picks)
    return _byte_levels(pick_bytes(first, second, halves), DTYPE)


@inline
def _signed_bytes(quads: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Pairs that have each byte of `quads` for a low half, and only its sign in the high half."""
    tops = weave(signs, signs)
    tops = weave(tops << 4, tops)
    tops = weave(tops << 2, tops)
    tops = weave(tops << 1, tops) & 0x80808080
    picks = tl.full(signs.shape, 0x6140, tl.uint32)
    picks = weave(picks, picks + 0x1010)
    picks = weave(picks, picks)
    picks = weave(picks, picks)
    return pick_bytes(weave(quads, quads), tops, weave(picks, picks + 0x0202))


@inline
def _grid_weights(
    grid: tl.tensor, index: tl.tensor, signs: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Points of a codebook, a byte a weight: random look-ups cost by the bytes that they fetch.

    Under its sign a byte is already a bf16, worth that many times 2**-133. The scale takes back
    all of that factor but GRID_GAIN, which could overflow it, and the matmul does the rest.
    """
    if grid.dtype == tl.pointer_type(tl.bfloat16):  # `Tile.wide_grid`
        levels = look_up(grid.to(tl.pointer_type(tl.int32)), index, 16 // index.shape[2])
        levels = flip_bits(levels, _fan(_rotate(signs, 17), 16, 1), 0x80008000)
        return _scaled(levels, scale * (1 / _GRID_GAIN), None, DTYPE)
    elif tl.bfloat16 == DTYPE:
        pairs = _signed_bytes(look_up(grid, index, 8 // index.shape[2]), signs)
        return _scaled(pairs, scale * (2.0**133 / _GRID_GAIN), None, DTYPE)
    else:
        pairs = _signed_bytes(look_up(grid, index, 8 // index.shape[2]), signs)
        sizes = flip_bits(_constant(_whole(DTYPE)), pairs, 0x007F007F)
        sizes = _add(sizes, _constant(_whole(DTYPE, 0, 1)), DTYPE)
        return _scaled(flip_bits(sizes, pairs, 0x80008000), scale, None, DTYPE)


@inline
def _even_signs(words: tl.tensor) -> tl.tuple:
    """Every eighth sign is the parity of the other seven, so its place carries a spare bit.

    Returns the signs, and the spare bits at 0, 4, 8 and 12.
    """
    parity = words ^ (words << 16)
    parity ^= parity << 2
    parity ^= parity << 1
    return flip_bits(words, parity, 0x88880000), (words >> 19) & 0x1111


@inline
def _odd_scale(d: tl.tensor, codes: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return _fp16(d) * UNIT * _number(2 * codes + 1)


@inline
def _gather_nibble(spare: tl.tensor) -> tl.tensor:
    return ((spare * 0x1248) >> 12) & 15


@inline
def _scaled(levels: tl.tensor, scale: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """levels * scale + bias: in fp32 exactly as `gguf` has it, else two weights at a time."""
    if tl.float32 == DTYPE:
        scale = _stretch(scale)
        weights = widen(unpair(levels, tl.bfloat16)) * weave(scale, scale)
        if bias is not None:
            bias = _stretch(bias)
            weights += weave(bias, bias)
        return weights
    else:
        offset = _constant(0x80008000) if bias is None else _stretch(twice(bias, DTYPE))
        return unpair(fma_pairs(levels, _stretch(twice(scale, DTYPE)), offset, DTYPE), DTYPE)


@inline
def f32(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return narrow(fields[0].to(tl.float32, bitcast=True), DTYPE)


@inline
def f16(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    weights = unpair(fields[0], tl.float16)
    return weights if tl.float16 == DTYPE else narrow(widen(weights), DTYPE)


@inline
def bf16(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    weights = unpair(fields[0], tl.bfloat16)
    return weights if tl.bfloat16 == DTYPE else narrow(widen(weights), DTYPE)


@inline
def q4_0(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_levels(codes, None, 8, DTYPE), _fp16(d), None, DTYPE)


@inline
def q4_1(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _centred(codes, None, 8, _fp16(d), _fp16(d >> 16), DTYPE)


@inline
def q5_0(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, d = fields
    return _scaled(_levels(low, high, 16, DTYPE), _fp16(d), None, DTYPE)


@inline
def q5_1(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, d = fields
    return _centred(low, high, 16, _fp16(d), _fp16(d >> 16), DTYPE)


@inline
def _centred(
    low: tl.tensor,
    high: tl.tensor,
    MIDDLE: tl.constexpr,
    scale: tl.tensor,
    bias: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """code * scale + bias. About the middle code the terms no longer cancel, and round less."""
    if tl.float32 == DTYPE:
        return _scaled(_levels(low, high, 0, DTYPE), scale, bias, DTYPE)
    else:
        return _scaled(_levels(low, high, MIDDLE, DTYPE), scale, bias + MIDDLE * scale, DTYPE)


@inline
def q8_0(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_byte_levels(codes, DTYPE), _fp16(d), None, DTYPE)


@inline
def q2_k(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d, dmin = fields
    scales = _fan(scales, 2, 8)
    scale, bias = _fp16(d) * _number(scales & 15), -_fp16(dmin) * _number((scales >> 4) & 15)
    return _centred(codes, None, 2, scale, bias, DTYPE)


@inline
def q3_k(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d = fields
    scale = _fp16(d) * (_number(_cut(scales, 2, 8)) - 32)
    return _scaled(_levels(low, high, 4, DTYPE), scale, None, DTYPE)


@inline
def q4_k(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d, dmin = fields
    scale, bias = _fp16(d) * _number(scales & 63), -_fp16(dmin) * _number((scales >> 8) & 63)
    return _centred(codes, None, 8, scale, bias, DTYPE)


@inline
def q5_k(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d, dmin = fields
    scale, bias = _fp16(d) * _number(scales & 63), -_fp16(dmin) * _number((scales >> 8) & 63)
    return _centred(low, high, 16, scale, bias, DTYPE)


@inline
def q6_k(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d = fields
    scale = _fp16(d) * (_number(_cut(scales ^ 0x8080, 2, 8)) - 128)
    return _scaled(_levels(low, high, 32, DTYPE), scale, None, DTYPE)


@inline
def tq2_0(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_levels(codes, None, 1, DTYPE), _fp16(d), None, DTYPE)


@inline
def iq4_nl(fields: tl.tuple, book: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_listed_levels(codes, book, DTYPE), _fp16(d), None, DTYPE)


@inline
def iq4_xs(fields: tl.tuple, book: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d = fields
    scale = _fp16(d) * (_number(scales & 63) - 32)
    return _scaled(_listed_levels(codes, book, DTYPE), scale, None, DTYPE)


@inline
def mxfp4(fields: tl.tuple, book: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, exponent = fields
    exponent &= 0xFF
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    scale = bits.to(tl.float32, bitcast=True)
    return _scaled(_listed_levels(codes, book, DTYPE), scale, None, DTYPE)


@inline
def nvfp4(fields: tl.tuple, book: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales = fields
    scales = _cut(scales, 2, 8)
    scale = from_e4m3(tl.where(scales == 0x7F, 0, scales & 0x7F), False).to(tl.float32) * 0.5
    return _scaled(_listed_levels(codes, book, DTYPE), scale, None, DTYPE)


@inline
def iq1_s(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    codes = look_up(book, _cut(index, 4, 8) | (_cut(rest, 4, 3) << 8), 1)
    scale = _odd_scale(d, (rest >> 12) & 7, 1.0)
    bias = scale * tl.where((rest & 0x8000) == 0, 0.125, -0.125)
    return _scaled(_levels(codes, None, 1, DTYPE), scale, bias, DTYPE)


@inline
def iq1_m(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, scales, d = fields
    rest = _fan(rest, 4, 4)
    codes = look_up(book, _cut(index, 4, 8) | ((rest & 7) << 8), 1)
    scale = _odd_scale(d, _cut(scales, 2, 3), 1.0)
    bias = weave(scale, scale) * tl.where((rest & 8) == 0, 0.125, -0.125)
    return _scaled(_levels(codes, None, 1, DTYPE), scale, bias, DTYPE)


@inline
def iq2_xxs(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    signs, spare = _even_signs(rest)
    scale = _odd_scale(d, _gather_nibble(spare), 0.125)
    return _grid_weights(book, _cut(index, 4, 8), signs, scale, DTYPE)


@inline
def iq2_xs(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, scales, d = fields
    signs, spare = _even_signs(rest)
    scale = _odd_scale(d, _cut(scales, 2, 4), 0.125)
    return _grid_weights(book, _cut(index, 4, 8) | (_cut(spare, 4, 4) << 8), signs, scale, DTYPE)


@inline
def iq2_s(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, signs, rest, d = fields
    scale = _odd_scale(d, _cut(rest >> 8, 2, 4), 0.125)
    return _grid_weights(book, _cut(index, 4, 8) | (_cut(rest, 4, 2) << 8), signs, scale, DTYPE)


@inline
def iq3_xxs(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    signs, spare = _even_signs(rest)
    scale = _odd_scale(d, _gather_nibble(spare), 0.25)
    return _grid_weights(book, _cut(index, 4, 8), signs, scale, DTYPE)


@inline
def iq3_s(fields: tl.tuple, book: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, signs, rest, d = fields
    scale = _odd_scale(d, (rest >> 8) & 15, 1.0)
    return _grid_weights(book, _cut(index, 4, 8) | (_cut(rest, 8, 1) << 8), signs, scale, DTYPE)
