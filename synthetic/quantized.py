"""Random weights in the formats of published safetensors, decoded by other libraries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

Encoded = tuple[dict[str, Tensor], Tensor]  # a module's tensors by suffix, and their values in fp32
_SPREAD = 0.02  # of the weights


def _between(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _floats(rows: int, columns: int) -> Encoded:
    weight = (torch.randn(rows, columns) * _SPREAD).bfloat16()
    return {"weight": weight}, weight.float()


def _nvfp4(is_modelopt: bool, rows: int, columns: int) -> Encoded:
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = _between(100, 448, rows, columns // 16).to(torch.float8_e4m3fn)
    factor = _between(0.5, 2) * _SPREAD / 900  # another for each matrix, so gate's is not up's
    levels = unpack_fp4_from_uint8(codes, rows, columns, torch.float32)
    values = levels * scales.float().repeat_interleave(16, 1)
    if is_modelopt:
        own = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(7.0)}
        return own | {"weight_scale": scales}, values * factor
    divisor = (1 / factor)[None]
    own = {
        "weight_packed": codes,
        "weight_global_scale": divisor,
        "input_global_scale": divisor * 7,
    }
    return own | {"weight_scale": scales}, values / divisor


def _decoded_fp8(codes: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    whole = pad(codes.float(), (0, 0, 0, -len(codes) % block_rows))  # it takes no partial block
    return Fp8Dequantize(None)._dequantize_one(whole, scales, torch.float32)[: len(codes)]


def _fp8(layout: str, rows: int, columns: int) -> Encoded:
    codes = (torch.randn(rows, columns) * 64).to(torch.float8_e4m3fn)
    if layout == "mx":
        scales = torch.randint(114, 117, (rows, columns // 32), dtype=torch.uint8)
        return {"weight": codes, "weight_scale": scales}, _decoded_fp8(codes, scales, 1)
    height, width = {"rows": (1, columns), "whole": (rows, columns)}.get(layout, (128, 128))
    scales = _between(0.5, 1.5, -(-rows // height), columns // width) * _SPREAD / 64
    scales = scales.bfloat16() if layout == "rows" else scales
    stored = {
        "blocks": {"weight_scale_inv": scales},
        "modelopt": {"weight_scale": scales[:, None, :, None]},
        "rows": {"weight_scale": scales},
        "whole": {"weight_scale": scales[0, 0]},
    }
    return {"weight": codes} | stored[layout], _decoded_fp8(codes, scales, height)


FORMATS: dict[str, Callable[[int, int], Encoded]] = {
    "bf16": _floats,
    "nvfp4-modelopt": partial(_nvfp4, True),
    "nvfp4-compressed": partial(_nvfp4, False),
    "fp8": partial(_fp8, "blocks"),
    "fp8-modelopt": partial(_fp8, "modelopt"),
    "fp8-per-row": partial(_fp8, "rows"),
    "fp8-per-matrix": partial(_fp8, "whole"),
    "mxfp8": partial(_fp8, "mx"),
}
