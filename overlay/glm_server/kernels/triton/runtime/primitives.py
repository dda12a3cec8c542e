"""Small device functions that the kernels share. Most are one PTX instruction.

A "pair" is a uint32 that holds two bf16 values, the first in its low half.
"""

import triton
import triton.language as tl

from glm_server.planning.geometry import FP8_MAX, FP8_MIN_PEAK

_FP8_MAX, _FP8_MIN_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(FP8_MIN_PEAK)


@triton.constexpr_function
def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two [a, b, n] to [a, b, 2 n], alternating."""
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 2 * even.shape[2])


@triton.jit
def ordered_bits(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an int32 that sorts as the float does, and back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def load_sort_keys(scores: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads fp32 scores as int32 that sort the same way, all above -2**31. -0 ties with 0.

    They are loaded as integers because a compiler may change the bits of a NaN. Two passes would
    then sort it differently, and leave entries of a selection unwritten.
    """
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)), mask, 0)
    return ordered_bits(bits) - (bits >> 31)


@triton.jit
def unpair(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """[a, b, n] pairs to [a, b, 2 n] floats."""
    halves = interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.to(HALF, bitcast=True)


@triton.jit
def to_pairs(values: tl.tensor) -> tl.tensor:
    """Pairs that hold each fp32 value in both halves."""
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,r", [values], tl.uint32, True, 1)


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def flip_bits(base: tl.tensor, words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """base ^ (words & MASK), in one instruction. The compiler would use two."""
    operands = [words, tl.full([], MASK, tl.uint32), base]
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6a;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """CUDA's __byte_perm: nibble i of `picks` chooses byte i from the eight of `low` and `high`."""
    code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, picks], tl.uint32, True, 1)


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """[a, b, n] indices to their [a, b, n * WORDS] words.

    Triton would pipeline a tl.load through shared memory, like the weights. This one reads L1.
    """
    shared: tl.constexpr = table.dtype == tl.int32  # an address from `grid_for`
    code: tl.constexpr = _look_up_code(WORDS, shared)
    operands = [table.to(tl.int64), index * (4 * WORDS)]
    if WORDS == 1:
        return tl.inline_asm_elementwise(code, "=r,l,r", operands, index.dtype, True, 1)
    elif WORDS == 2:
        a, b = tl.inline_asm_elementwise(
            code, "=r,=r,l,r", operands, (index.dtype, index.dtype), True, 1
        )
        return interleave(a, b)
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            code,
            "=r,=r,=r,=r,l,r",
            operands,
            (index.dtype, index.dtype, index.dtype, index.dtype),
            True,
            1,
        )
        return interleave(interleave(a, c), interleave(b, d))


@triton.constexpr_function
def _look_up_code(words: int, shared: bool) -> str:
    vector, results = f".v{words}" * (words > 1), ", ".join(f"${i}" for i in range(words))
    if shared:
        return (
            f"{{ .reg .b32 at; cvt.u32.u64 at, ${words}; add.u32 at, at, ${words + 1};"
            f"ld.shared{vector}.b32 {{{results}}}, [at]; }}"
        )
    return (
        f"{{ .reg .b64 at; cvt.u64.u32 at, ${words + 1}; add.u64 at, at, ${words};"
        f"ld.global.nc{vector}.b32 {{{results}}}, [at]; }}"
    )


@triton.jit
def from_e4m3(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """uint8 to fp16, exactly. NATIVE needs SM89, the first with an e4m3 type."""
    if NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        shrunk = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        return shrunk * 256.0


@triton.jit
def from_packed_e4m3(packed: tl.tensor, HIGH: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Each int16 holds two e4m3 values. Returns the low or the high one, as fp16."""
    if NATIVE:
        code: tl.constexpr = (
            "{ .reg .b32 sorted; .reg .b16 low, high; prmt.b32 sorted, $1, 0, 0x3120;"
            "mov.b32 {low, high}, sorted; cvt.rn.f16x2.e4m3x2 $0, "
        )
        which: tl.constexpr = "high; }" if HIGH else "low; }"
        return tl.inline_asm_elementwise(code + which, "=r,r", [packed], tl.float16, True, 2)
    else:
        return from_e4m3(packed >> 8 if HIGH else packed, False)


@triton.jit
def to_e4m3(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """fp32 within +-448 to uint8, to the nearest."""
    if NATIVE:
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(values), _FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Floats near 2**14 are 2**-9 apart, as e4m3's subnormals are.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def to_fp8(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tuple:
    """fp32 [rows, n] to e4m3 bytes, and a scale for each row."""
    scales = tl.maximum(tl.max(tl.abs(values), 1), _FP8_MIN_PEAK) * (1 / _FP8_MAX)
    return to_e4m3(tl.div_rn(values, scales[:, None].broadcast_to(values.shape)), NATIVE), scales
