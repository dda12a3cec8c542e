"""Single GPU instructions, each with a spelled-out twin for the interpreter.

The interpreter refuses inline assembly, and gets bf16 arithmetic and fp8 casts wrong.
A "pair" is a uint32 that holds two 16-bit floats, the first in its low half.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from glm_server.planning.geometry import FP8_MAX, FP8_MIN_PEAK

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_FP8_MAX, _FP8_MIN_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(FP8_MIN_PEAK)

if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # It would test each integer operation for overflow, and then drop the answer.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def inline(function: Any) -> Any:
    """triton.jit for a helper. The interpreter spends milliseconds entering a jitted one."""
    return function if INTERPRETED else triton.jit(function)


@triton.constexpr_function
def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


@inline
def weave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two [a, b, n] to [a, b, 2 n], alternating."""
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 2 * even.shape[2])


@inline
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        return bits.to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@inline
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 to DTYPE, to the nearest."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@inline
def flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an int32 in the same order; it is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@inline
def load_ranks(scores: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """fp32 scores as int32 in the same order, above -2**31. -0 ties with 0.

    They are read as integers: a compiler may change the bits of a float that is NaN, and two
    passes that ranked it differently would leave entries of a selection unwritten.
    """
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)), mask, 0)
    return flip(bits) - (bits >> 31)


@inline
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = widen(left), widen(right)
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="ieee")
    else:
        return tl.dot(left, right, total)


@inline
def unpair(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """[a, b, n] pairs to [a, b, 2 n] floats."""
    halves = weave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return halves.to(HALF, bitcast=True)


@inline
def twice(values: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Pairs that hold each fp32 value in both halves."""
    if INTERPRETED:
        return narrow(values, HALF).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
    else:
        kind: tl.constexpr = "f16x2" if tl.float16 == HALF else "bf16x2"
        code: tl.constexpr = "cvt.rn." + kind + ".f32 $0, $1, $1;"
        return tl.inline_asm_elementwise(code, "=r,r", [values], tl.uint32, True, 1)


@inline
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b = tl.broadcast(a, b)
        a, c = tl.broadcast(a, c)
        exact = widen(unpair(a, HALF)) * widen(unpair(b, HALF)) + widen(unpair(c, HALF))
        halves = narrow(exact, HALF).to(tl.uint16, bitcast=True).to(tl.uint32)
        low, high = tl.split(halves.reshape(a.shape[0], a.shape[1], a.shape[2], 2))
        return low | (high << 16)
    else:
        kind: tl.constexpr = "f16x2" if tl.float16 == HALF else "bf16x2"
        code: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@inline
def flip_bits(base: tl.tensor, words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """base ^ (words & MASK). Left to itself, the compiler spends two instructions on it."""
    if INTERPRETED:
        return base ^ (words & MASK)
    else:
        operands = [words, tl.full([], MASK, tl.uint32), base]
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6a;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.uint32, True, 1)


@inline
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Byte i is the one of `low` and `high`'s eight that nibble i of `picks` (0 to 7) names."""
    if INTERPRETED:
        choices = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
        picked = picks * 0
        for i in tl.static_range(4):
            byte = (choices >> ((picks >> 4 * i) & 7).to(tl.uint64) * 8) & 0xFF
            picked |= byte.to(tl.uint32) << 8 * i
        return picked
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, picks], tl.uint32, True, 1)


@inline
def look_up(table: tl.tensor, index: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """[a, b, n] indices to their [a, b, n * WORDS] words.

    A tl.load would be staged through shared memory like the weights; this one stays in L1.
    """
    if INTERPRETED:
        offsets = index.to(tl.int32)[:, :, :, None] * WORDS + tl.arange(0, WORDS)
        words = tl.load(table + offsets).to(tl.uint32, bitcast=True)
        return words.reshape(index.shape[0], index.shape[1], index.shape[2] * WORDS)
    else:
        shared: tl.constexpr = table.dtype == tl.int32  # an address from `grid_for`
        operands = [table.to(tl.int64), index * (4 * WORDS)]
        if WORDS == 1:
            return tl.inline_asm_elementwise(
                _look_up_code(1, shared), "=r,l,r", operands, index.dtype, True, 1
            )
        elif WORDS == 2:
            a, b = tl.inline_asm_elementwise(
                _look_up_code(2, shared), "=r,=r,l,r", operands, (index.dtype, index.dtype), True, 1
            )
            return weave(a, b)
        else:
            a, b, c, d = tl.inline_asm_elementwise(
                _look_up_code(4, shared),
                "=r,=r,=r,=r,l,r",
                operands,
                (index.dtype, index.dtype, index.dtype, index.dtype),
                True,
                1,
            )
            return weave(weave(a, c), weave(b, d))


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


@inline
def from_e4m3(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """uint8 to fp16, exactly. Cards before SM89 have no such type."""
    if NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        shrunk = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        return shrunk * 256.0


@inline
def from_e4m3_twin(twins: tl.tensor, HIGH: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The low or the high byte of each int16, as fp16."""
    if NATIVE:
        code: tl.constexpr = (
            "{ .reg .b32 sorted; .reg .b16 low, high; prmt.b32 sorted, $1, 0, 0x3120;"
            "mov.b32 {low, high}, sorted; cvt.rn.f16x2.e4m3x2 $0, "
        )
        which: tl.constexpr = "high; }" if HIGH else "low; }"
        return tl.inline_asm_elementwise(code + which, "=r,r", [twins], tl.float16, True, 2)
    else:
        return from_e4m3(twins >> 8 if HIGH else twins, False)


@inline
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


@inline
def to_fp8(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tuple:
    """fp32 [rows, n] to e4m3 bytes, and a scale for each row."""
    scales = tl.maximum(tl.max(tl.abs(values), 1), _FP8_MIN_PEAK) * (1 / _FP8_MAX)
    return to_e4m3(tl.div_rn(values, scales[:, None].broadcast_to(values.shape)), NATIVE), scales
