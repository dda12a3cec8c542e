"""A small decoder for each type: from the fields of `fields.py` to weights.

Every tensor is [threads, 2 rows, n], where the last axis spans one group of 32 weights.
Values only ever move within that axis, so a decoder compiles to register arithmetic.
Most decoders find each weight's level (a small whole number, exact in bf16), then scale it.
DTYPE is bf16 in a matmul, and fp32 where the result must equal `gguf.dequantize` exactly.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton.runtime.primitives import (
    flip_bits,
    fma_pairs,
    from_e4m3,
    interleave,
    look_up,
    permute_bytes,
    to_pairs,
    unpair,
)

GRID_GAIN = 2.0**32
_GRID_GAIN = tl.constexpr(GRID_GAIN)


@triton.constexpr_function
def _magic(plus: int = 0, sign: int = 0) -> int:
    """A pair of 128 + `plus`. From 128 to 255, a bf16's low seven bits count whole numbers."""
    return (0x4300 + plus + (sign << 15)) * 0x10001


@triton.constexpr_function
def _mask(bits: int, above: int) -> int:
    return ((1 << bits) - 1 << above) * 0x10001


@triton.jit
def _constant(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([], VALUE, tl.uint32)


@triton.jit
def _rotate(words: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    return (words >> RIGHT) | (words << (32 - RIGHT))


@triton.jit
def _rotations(words: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """COUNT copies of each word, each rotated BITS further than the last."""
    for level in tl.static_range(1, 5):
        if COUNT >> level:
            words = interleave(words, _rotate(words, BITS * (COUNT >> level)))
    return words


@triton.jit
def _bit_fields(words: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The first COUNT numbers of BITS bits in each word."""
    return _rotations(words, COUNT, BITS) & ((1 << BITS) - 1)


@triton.jit
def _repeat_to_16(values: tl.tensor) -> tl.tensor:
    """Repeat each value until there is one for each of the group's 16 pairs."""
    for _ in tl.static_range(4):
        if values.shape[2] < 16:
            values = interleave(values, values)
    return values


@triton.jit
def _to_float(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int32, bitcast=True).to(tl.float32)


@triton.jit
def _fp16(words: tl.tensor) -> tl.tensor:
    return words.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return fma_pairs(a, _constant(0x3F803F80), b)


@triton.jit
def _levels(low: tl.tensor, high: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """Unsigned codes minus ZERO. `high`, if any, holds their upper bits, already moved up."""
    bits: tl.constexpr = low.shape[2]
    pairs = _constant(_magic())
    pairs = flip_bits(pairs, _rotations(low, 16 // bits, bits), _mask(bits, 0))
    if high is not None:
        more: tl.constexpr = high.shape[2]
        pairs = flip_bits(pairs, _rotations(high, 16 // more, more), _mask(more, bits))
    return _add(pairs, _constant(_magic(ZERO, 1)))


@triton.jit
def _byte_levels(words: tl.tensor) -> tl.tensor:
    """int8 codes. bf16 has seven bits of mantissa, so the top bit is subtracted separately."""
    words = _rotations(words, 2, 8)
    rest = flip_bits(_constant(_magic()), words, 0x007F007F)
    sign = flip_bits(_constant(_magic(0, 1)), words, 0x00800080)
    return _add(rest, sign)


@triton.constexpr_function
def _four_bytes(values: bytes, first: int) -> int:
    return int.from_bytes(values[first : first + 4], "little")


@triton.jit
def _codebook_levels(words: tl.tensor, CODEBOOK: tl.constexpr) -> tl.tensor:
    """Each nibble indexes the 16 int8 values of CODEBOOK, which is held in four registers."""
    picks = _rotations(words & 0x77777777, 2, 16)
    halves = _rotations(flip_bits(_constant(0x32103210), words >> 1, 0x44444444), 2, 16)
    first = permute_bytes(
        _constant(_four_bytes(CODEBOOK, 0)), _constant(_four_bytes(CODEBOOK, 4)), picks
    )
    second = permute_bytes(
        _constant(_four_bytes(CODEBOOK, 8)), _constant(_four_bytes(CODEBOOK, 12)), picks
    )
    return _byte_levels(permute_bytes(first, second, halves))


@triton.jit
def _signed_bytes(quads: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Widens each byte of `quads` to 16 bits, with its sign as the top bit. Returns pairs."""
    tops = interleave(signs, signs)
    tops = interleave(tops << 4, tops)
    tops = interleave(tops << 2, tops)
    tops = interleave(tops << 1, tops) & 0x80808080
    picks = tl.full(signs.shape, 0x6140, tl.uint32)
    picks = interleave(picks, picks + 0x1010)
    picks = interleave(picks, picks)
    picks = interleave(picks, picks)
    return permute_bytes(interleave(quads, quads), tops, interleave(picks, picks + 0x0202))


@triton.jit
def _grid_weights(
    grid: tl.tensor, index: tl.tensor, signs: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Looks weights up in a codebook. It has one byte a weight, since wider look-ups are slower.

    A byte n with a sign bit at the top of 16 bits is the subnormal bf16 n * 2**-133, so it needs
    no conversion. Multiplying the scale by 2**133 could overflow, so the scale takes only part of
    that factor, and the matmul applies the remaining GRID_GAIN to its result.
    """
    if grid.dtype == tl.pointer_type(tl.bfloat16):  # `Tile.wide_grid`
        levels = look_up(grid.to(tl.pointer_type(tl.int32)), index, 16 // index.shape[2])
        levels = flip_bits(levels, _rotations(_rotate(signs, 17), 16, 1), 0x80008000)
        return _scaled(levels, scale * (1 / _GRID_GAIN), None, DTYPE)
    elif tl.bfloat16 == DTYPE:
        pairs = _signed_bytes(look_up(grid, index, 8 // index.shape[2]), signs)
        return _scaled(pairs, scale * (2.0**133 / _GRID_GAIN), None, DTYPE)
    else:
        pairs = _signed_bytes(look_up(grid, index, 8 // index.shape[2]), signs)
        sizes = flip_bits(_constant(_magic()), pairs, 0x007F007F)
        sizes = _add(sizes, _constant(_magic(0, 1)))
        return _scaled(flip_bits(sizes, pairs, 0x80008000), scale, None, DTYPE)


@triton.jit
def _even_signs(words: tl.tensor) -> tl.tuple:
    """ggml stores seven signs of eight, and the last is their parity. Its bit holds other data.

    Returns all the signs, and those extra bits at positions 0, 4, 8 and 12.
    """
    parity = words ^ (words << 16)
    parity ^= parity << 2
    parity ^= parity << 1
    return flip_bits(words, parity, 0x88880000), (words >> 19) & 0x1111


@triton.jit
def _odd_scale(d: tl.tensor, codes: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return _fp16(d) * UNIT * _to_float(2 * codes + 1)


@triton.jit
def _gather_nibble(extra: tl.tensor) -> tl.tensor:
    return ((extra * 0x1248) >> 12) & 15


@triton.jit
def _scaled(levels: tl.tensor, scale: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """levels * scale + bias. fp32 matches `gguf` exactly; bf16 does two weights at a time."""
    if tl.float32 == DTYPE:
        scale = _repeat_to_16(scale)
        weights = unpair(levels, tl.bfloat16).to(tl.float32) * interleave(scale, scale)
        if bias is not None:
            bias = _repeat_to_16(bias)
            weights += interleave(bias, bias)
        return weights
    else:
        offset = _constant(0x80008000) if bias is None else _repeat_to_16(to_pairs(bias))
        return unpair(fma_pairs(levels, _repeat_to_16(to_pairs(scale)), offset), DTYPE)


@triton.jit
def f32(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return fields[0].to(tl.float32, bitcast=True).to(DTYPE)


@triton.jit
def f16(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return unpair(fields[0], tl.float16).to(tl.float32).to(DTYPE)


@triton.jit
def bf16(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return unpair(fields[0], tl.bfloat16).to(DTYPE)


@triton.jit
def q4_0(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_levels(codes, None, 8), _fp16(d), None, DTYPE)


@triton.jit
def q4_1(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _centred(codes, None, 8, _fp16(d), _fp16(d >> 16), DTYPE)


@triton.jit
def q5_0(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, d = fields
    return _scaled(_levels(low, high, 16), _fp16(d), None, DTYPE)


@triton.jit
def q5_1(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, d = fields
    return _centred(low, high, 16, _fp16(d), _fp16(d >> 16), DTYPE)


@triton.jit
def _centred(
    low: tl.tensor,
    high: tl.tensor,
    MIDDLE: tl.constexpr,
    scale: tl.tensor,
    bias: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """code * scale + bias. In bf16 the codes are centred first, to avoid cancellation."""
    if tl.float32 == DTYPE:
        return _scaled(_levels(low, high, 0), scale, bias, DTYPE)
    else:
        return _scaled(_levels(low, high, MIDDLE), scale, bias + MIDDLE * scale, DTYPE)


@triton.jit
def q8_0(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_byte_levels(codes), _fp16(d), None, DTYPE)


@triton.jit
def q2_k(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d, dmin = fields
    scales = _rotations(scales, 2, 8)
    scale, bias = _fp16(d) * _to_float(scales & 15), -_fp16(dmin) * _to_float((scales >> 4) & 15)
    return _centred(codes, None, 2, scale, bias, DTYPE)


@triton.jit
def q3_k(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d = fields
    scale = _fp16(d) * (_to_float(_bit_fields(scales, 2, 8)) - 32)
    return _scaled(_levels(low, high, 4), scale, None, DTYPE)


@triton.jit
def q4_k(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d, dmin = fields
    scale, bias = _fp16(d) * _to_float(scales & 63), -_fp16(dmin) * _to_float((scales >> 8) & 63)
    return _centred(codes, None, 8, scale, bias, DTYPE)


@triton.jit
def q5_k(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d, dmin = fields
    scale, bias = _fp16(d) * _to_float(scales & 63), -_fp16(dmin) * _to_float((scales >> 8) & 63)
    return _centred(low, high, 16, scale, bias, DTYPE)


@triton.jit
def q6_k(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high, scales, d = fields
    scale = _fp16(d) * (_to_float(_bit_fields(scales ^ 0x8080, 2, 8)) - 128)
    return _scaled(_levels(low, high, 32), scale, None, DTYPE)


@triton.jit
def tq2_0(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_levels(codes, None, 1), _fp16(d), None, DTYPE)


@triton.jit
def iq4_nl(fields: tl.tuple, codebook: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, d = fields
    return _scaled(_codebook_levels(codes, codebook), _fp16(d), None, DTYPE)


@triton.jit
def iq4_xs(fields: tl.tuple, codebook: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales, d = fields
    scale = _fp16(d) * (_to_float(scales & 63) - 32)
    return _scaled(_codebook_levels(codes, codebook), scale, None, DTYPE)


@triton.jit
def mxfp4(fields: tl.tuple, codebook: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, exponent = fields
    exponent &= 0xFF
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    scale = bits.to(tl.float32, bitcast=True)
    return _scaled(_codebook_levels(codes, codebook), scale, None, DTYPE)


@triton.jit
def nvfp4(fields: tl.tuple, codebook: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    codes, scales = fields
    scales = _bit_fields(scales, 2, 8)
    scale = from_e4m3(tl.where(scales == 0x7F, 0, scales & 0x7F), False).to(tl.float32) * 0.5
    return _scaled(_codebook_levels(codes, codebook), scale, None, DTYPE)


@triton.jit
def iq1_s(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    codes = look_up(codebook, _bit_fields(index, 4, 8) | (_bit_fields(rest, 4, 3) << 8), 1)
    scale = _odd_scale(d, (rest >> 12) & 7, 1.0)
    bias = scale * tl.where((rest & 0x8000) == 0, 0.125, -0.125)
    return _scaled(_levels(codes, None, 1), scale, bias, DTYPE)


@triton.jit
def iq1_m(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, scales, d = fields
    rest = _rotations(rest, 4, 4)
    codes = look_up(codebook, _bit_fields(index, 4, 8) | ((rest & 7) << 8), 1)
    scale = _odd_scale(d, _bit_fields(scales, 2, 3), 1.0)
    bias = interleave(scale, scale) * tl.where((rest & 8) == 0, 0.125, -0.125)
    return _scaled(_levels(codes, None, 1), scale, bias, DTYPE)


@triton.jit
def iq2_xxs(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    signs, extra = _even_signs(rest)
    scale = _odd_scale(d, _gather_nibble(extra), 0.125)
    return _grid_weights(codebook, _bit_fields(index, 4, 8), signs, scale, DTYPE)


@triton.jit
def iq2_xs(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, scales, d = fields
    signs, extra = _even_signs(rest)
    scale = _odd_scale(d, _bit_fields(scales, 2, 4), 0.125)
    return _grid_weights(
        codebook, _bit_fields(index, 4, 8) | (_bit_fields(extra, 4, 4) << 8), signs, scale, DTYPE
    )


@triton.jit
def iq2_s(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, signs, rest, d = fields
    scale = _odd_scale(d, _bit_fields(rest >> 8, 2, 4), 0.125)
    return _grid_weights(
        codebook, _bit_fields(index, 4, 8) | (_bit_fields(rest, 4, 2) << 8), signs, scale, DTYPE
    )


@triton.jit
def iq3_xxs(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, rest, d = fields
    signs, extra = _even_signs(rest)
    scale = _odd_scale(d, _gather_nibble(extra), 0.25)
    return _grid_weights(codebook, _bit_fields(index, 4, 8), signs, scale, DTYPE)


@triton.jit
def iq3_s(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    index, signs, rest, d = fields
    scale = _odd_scale(d, (rest >> 8) & 15, 1.0)
    return _grid_weights(
        codebook, _bit_fields(index, 4, 8) | (_bit_fields(rest, 8, 1) << 8), signs, scale, DTYPE
    )


@triton.jit
def _e4m3_levels(words: tl.tensor) -> tl.tensor:
    """An e4m3's bits, moved to their places in a bf16, read as its value times 2**-120."""
    words = _rotations(words, 2, 8)
    shrunk = flip_bits((words << 8) & 0x80008000, words << 4, 0x07F007F0)
    return fma_pairs(shrunk, _constant(0x7B807B80), _constant(0x80008000))


@triton.jit
def fp8(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, low, high = fields
    levels, scale = (
        _e4m3_levels(codes),
        ((low & 0xFFFF) | (high << 16)).to(tl.float32, bitcast=True),
    )
    if tl.float32 == DTYPE:
        return _scaled(levels, scale, None, DTYPE)
    else:
        # Rounding the scale to bf16 would bias a whole block, so it is applied as two terms.
        upper = scale.to(tl.bfloat16).to(tl.float32)
        rest = fma_pairs(levels, _repeat_to_16(to_pairs(scale - upper)), _constant(0x80008000))
        return unpair(fma_pairs(levels, _repeat_to_16(to_pairs(upper)), rest), DTYPE)


@triton.jit
def mxfp8(fields: tl.tuple, codebook: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    codes, exponent = fields
    bits = tl.maximum((exponent & 0xFF) << 23, 1 << 22)  # 2**-127 is subnormal
    return _scaled(_e4m3_levels(codes), bits.to(tl.float32, bitcast=True), None, DTYPE)
