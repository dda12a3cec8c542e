"""Where each type keeps its bits in the file, and how its decoder wants them.

Each function gets `bits`, the numbers of the bits of 256 weights as [blocks, bytes, 8], slices it
as if it were the data, and returns fields: [8 groups, width] for each group of 32 weights, [16] for
an fp16 that all of them share, or [2, 1, 16] for 16 bits that each 128 weights share. Repacking is
that permutation of bits, so it loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.int64]
ZERO = -1  # a bit that the file does not have


def _groups(*parts: Bits, width: int = 0) -> Bits:
    """The parts side by side for each group, padded to `width`."""
    joined = np.concatenate([part.reshape(8, -1) for part in parts], axis=1)
    return np.pad(joined, [(0, 0), (0, max(0, width - joined.shape[1]))], constant_values=ZERO)


def _bytes(numbers: Bits) -> Bits:
    """[..., n] padded to [..., 8]."""
    padding = np.full((*numbers.shape[:-1], 8 - numbers.shape[-1]), ZERO)
    return np.concatenate([numbers, padding], axis=-1)


def _planes(bits: Bits, run: int, width: int) -> Bits:
    """ggml's usual order: `run` bytes hold `run` numbers in their lowest bits, then `run` more."""
    return bits.reshape(-1, run, 8 // width, width).transpose(0, 2, 1, 3).reshape(-1, width)


def _paired(codes: Bits, above: int = 0) -> Bits:
    """Even weights in a word's low half and odd ones in its high half, so one mask finds a pair.

    Upper bits of a code come rotated to sit `above` its lower ones.
    """
    width = codes.shape[-1]
    words = codes.reshape(8, width, 16 // width, 2, width).transpose(0, 1, 3, 2, 4)
    return _groups(np.roll(words.reshape(-1, 32), above, axis=1))


def _listed(codes: Bits) -> Bits:
    """Nibbles in the order that makes their looked-up bytes `_paired`."""
    return _groups(codes.reshape(-1, 2, 2, 4).transpose(0, 2, 1, 3))


def _signs(seven: Bits, extra: Bits) -> Bits:
    """Seven signs for eight weights, and an extra bit in place of the eighth."""
    return _paired(np.concatenate([seven.reshape(32, 7), extra.reshape(32, 1)], 1).reshape(-1, 1))


def _k_scales(bits: Bits) -> Bits:
    """Q4_K's and Q5_K's 6-bit scale and minimum, a byte each."""
    scale, minimum, shared = bits.reshape(3, 4, 8)
    scale = np.concatenate([scale[:, :6], np.hstack([shared[:, :4], scale[:, 6:]])])
    minimum = np.concatenate([minimum[:, :6], np.hstack([shared[:, 4:], minimum[:, 6:]])])
    return _groups(_bytes(scale), _bytes(minimum))


def _floats(bits: Bits) -> list[Bits]:
    return [_groups(bits)]


def _q4(bits: Bits) -> list[Bits]:
    return [_paired(_planes(bits[:, -16:], 16, 4)), _groups(bits[:, :-16])]


def _q5(bits: Bits) -> list[Bits]:
    low, high = _planes(bits[:, -16:], 16, 4), bits[:, -20:-16].reshape(-1, 1)
    return [_paired(low), _paired(high, above=4), _groups(bits[:, :-20])]


def _q8_0(bits: Bits) -> list[Bits]:
    return [_paired(bits[:, 2:]), _groups(bits[:, :2])]


def _q2_k(bits: Bits) -> list[Bits]:
    scales, codes, d, dmin = np.split(bits[0], [16, 80, 82])
    return [_paired(_planes(codes, 32, 2)), _groups(scales), d.ravel(), dmin.ravel()]


def _q3_k(bits: Bits) -> list[Bits]:
    high, low, scales_low, scales_high, d = np.split(bits[0], [32, 96, 104, 108])
    scales = _bytes(np.hstack([_planes(scales_low, 8, 4), _planes(scales_high, 4, 2)]))
    low, high = _planes(low, 32, 2), _planes(high, 32, 1)
    return [_paired(low), _paired(high, above=2), _groups(scales), d.ravel()]


def _q4_k(bits: Bits) -> list[Bits]:
    d, dmin, scales, codes = np.split(bits[0], [2, 4, 16])
    return [_paired(_planes(codes, 32, 4)), _k_scales(scales), d.ravel(), dmin.ravel()]


def _q5_k(bits: Bits) -> list[Bits]:
    d, dmin, scales, high, low = np.split(bits[0], [2, 4, 16, 48])
    low, high = _planes(low, 32, 4), _planes(high, 32, 1)
    return [_paired(low), _paired(high, above=4), _k_scales(scales), d.ravel(), dmin.ravel()]


def _q6_k(bits: Bits) -> list[Bits]:
    low, high, scales, d = np.split(bits[0], [128, 192, 208])
    low, high = _planes(low, 64, 4), _planes(high, 32, 2)
    return [_paired(low), _paired(high, above=4), _groups(scales), d.ravel()]


def _tq2_0(bits: Bits) -> list[Bits]:
    return [_paired(_planes(bits[0, :64], 32, 2)), bits[0, 64:].ravel()]


def _listed_32(bits: Bits) -> list[Bits]:
    return [_listed(_planes(bits[:, -16:], 16, 4)), _groups(bits[:, :-16])]


def _iq4_xs(bits: Bits) -> list[Bits]:
    d, scales_high, scales_low, codes = np.split(bits[0], [2, 4, 8])
    return [_listed(_planes(codes, 16, 4)), _groups(scales_low, scales_high, width=8), d.ravel()]


def _nvfp4(bits: Bits) -> list[Bits]:
    return [_listed(_planes(bits[:, 4:], 8, 4)), _groups(bits[:, :4])]


def _iq1_s(bits: Bits) -> list[Bits]:
    d, index, rest = np.split(bits[0], [2, 34])
    return [_groups(index), _groups(rest), d.ravel()]


def _iq1_m(bits: Bits) -> list[Bits]:
    index, rest, scales = np.split(bits[0], [32, 48])
    scales, d = np.hsplit(scales.reshape(4, 16), [12])
    return [_groups(index), _groups(rest), _groups(scales, width=8), d.ravel()]


def _iq2_xxs(bits: Bits) -> list[Bits]:
    index, signs, scale = np.hsplit(_groups(bits[0, 2:]), [32, 60])
    return [index, _signs(signs, scale), bits[0, :2].ravel()]


def _iq2_xs(bits: Bits) -> list[Bits]:
    d, points, scales = np.split(bits[0], [2, 66])
    index, ninth, signs = np.hsplit(points.reshape(32, 16), [8, 9])
    return [_groups(index), _signs(signs, ninth), _groups(scales), d.ravel()]


def _iq2_s(bits: Bits) -> list[Bits]:
    d, index, signs, high, scales = np.split(bits[0], [2, 34, 66, 74])
    return [_groups(index), _paired(signs.reshape(-1, 1)), _groups(high, scales), d.ravel()]


def _iq3_xxs(bits: Bits) -> list[Bits]:
    d, index, rest = np.split(bits[0], [2, 66])
    return [_groups(index), _signs(*np.hsplit(_groups(rest), [28])), d.ravel()]


def _iq3_s(bits: Bits) -> list[Bits]:
    d, index, high, signs, scales = np.split(bits[0], [2, 66, 74, 106])
    rest = _groups(high, scales, width=16)
    return [_groups(index), _paired(signs.reshape(-1, 1)), rest, d.ravel()]


def _fp8(bits: Bits) -> list[Bits]:
    return [_paired(bits[:, 4:]), bits[:, :2].reshape(2, 1, 16), bits[:, 2:4].reshape(2, 1, 16)]


def _mxfp8(bits: Bits) -> list[Bits]:
    return [_paired(bits[:, 1:]), _groups(bits[:, :1])]


FIELDS: dict[str, Callable[[Bits], list[Bits]]] = {
    "FP8": _fp8,
    "MXFP8": _mxfp8,
    "F32": _floats,
    "F16": _floats,
    "BF16": _floats,
    "Q4_0": _q4,
    "Q4_1": _q4,
    "Q5_0": _q5,
    "Q5_1": _q5,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _listed_32,
    "IQ4_XS": _iq4_xs,
    "TQ2_0": _tq2_0,
    "MXFP4": _listed_32,
    "NVFP4": _nvfp4,
}
