"""Tells a module's format from its tensors. The config's lists of exceptions are often wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping

from glm_server.base.errors import Refusal
from glm_server.checkpoint.quant_types import FP8_BLOCK, QUANT_TYPES, QuantType
from glm_server.checkpoint.safetensors.unsupported import PACKED_INTEGERS, unsupported
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, StoredMatrix, StoredTensor

_FLOATS = "F32", "F16", "BF16"
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
# ModelOpt's and transformers' name for each part, then compressed-tensors' or another's.
_CODES, _SCALES = ("weight", "weight_packed"), ("weight_scale", "weight_scale_inv")
_GLOBAL_SCALES = "weight_scale_2", "weight_global_scale"
WEIGHT_PARTS = {*_CODES, *_SCALES, *_GLOBAL_SCALES}

Described = tuple[QuantType, tuple[int, ...], StoredMatrix]


def describe(module: str, parts: Mapping[str, StoredTensor]) -> Described:
    """The type and shape of the module's weights, and where they are. `parts` are by suffix."""
    names = [[it for it in group if it in parts] for group in (_CODES, _SCALES, _GLOBAL_SCALES)]
    codes, scales, global_scale = (parts[it[0]] if it else None for it in names)
    file = next(iter(parts.values())).file

    def faulty(cause: str) -> Refusal:
        return Refusal(file, f"{module}: {cause}", DOWNLOAD_AGAIN)

    if codes is None:
        raise faulty("its weight is missing")
    if codes.type == "I32":
        raise unsupported(file, PACKED_INTEGERS)
    for name, it in parts.items():
        if it.type not in _ITEM_BYTES:
            raise unsupported(file, f"{it.type} in {module}.{name}")
        if it.bytes != math.prod(it.shape) * _ITEM_BYTES[it.type]:
            raise faulty(f"{name} has {it.bytes:,} bytes for {it.type} {list(it.shape)}")
    matrix = StoredMatrix(codes, scales, global_scale, "weight_global_scale" in parts)
    if codes.type in _FLOATS and len(parts) == 1:
        return QUANT_TYPES[codes.type], codes.shape, matrix
    if scales is None and codes.type not in _FLOATS:
        raise faulty(f"the scales of its {codes.type} weight are missing")
    is_plain = len(codes.shape) == 2 and all(len(it) < 2 for it in names)
    if not (is_plain and scales and (found := _quantized(codes, scales, global_scale))):
        listed = ", ".join(f"{name} {it.type} {list(it.shape)}" for name, it in parts.items())
        raise Refusal(
            file,
            f"{module} has tensors whose types or shapes fit no format that is served: {listed}",
            "use a checkpoint in NVFP4, FP8 with blocks of 128, MXFP8 or BF16",
        )
    quant, columns = found
    if quant.name == "NVFP4" and global_scale is None:
        raise faulty("its global scale is missing")
    return quant, (codes.shape[0], columns), matrix


def _quantized(
    codes: StoredTensor, scales: StoredTensor, global_scale: StoredTensor | None
) -> tuple[QuantType, int] | None:
    """The type, and the number of columns."""
    rows, columns = codes.shape
    if (codes.type, scales.type) == ("U8", "F8_E4M3"):
        is_scalar = not global_scale or (
            global_scale.type in _FLOATS and math.prod(global_scale.shape) == 1
        )
        name, columns = "NVFP4", 2 * columns
        fits = is_scalar and scales.shape == (rows, columns // 16)
    elif codes.type != "F8_E4M3" or global_scale:
        return None
    elif scales.type in ("U8", "F8_E8M0"):
        name, fits = "MXFP8", scales.shape == (rows, columns // 32)
    else:
        # ModelOpt gives its grid two more axes of length 1.
        grid = scales.shape[::2] if scales.shape[1::2] == (1, 1) else (*scales.shape, 1, 1)[:2]
        grids = (-(-rows // FP8_BLOCK), columns // FP8_BLOCK), (rows, 1), (1, 1)
        name = "FP8"
        fits = (
            scales.type in _FLOATS and grid in grids and math.prod(grid) == math.prod(scales.shape)
        )
    quant = QUANT_TYPES[name]
    return (quant, columns) if fits and columns % quant.block_weights == 0 else None
