"""Recognizes the quantizations that we cannot read, so that a refusal can name them."""

from __future__ import annotations

import json
from typing import Any

from glm_server.base.errors import Refusal

PACKED_INTEGERS = "int4 or int8 (compressed-tensors' pack-quantized)"
_DESCRIPTIONS = {"CSF": "NVFP4 with CSF-compressed scales"}
_BY_METHOD = {"exl3": "EXL3", "awq": "AWQ", "gptq": "GPTQ"}
_BY_SUFFIX = {
    **dict.fromkeys(("trellis", "suh", "svh", "mcg", "mul1"), "EXL3"),
    **dict.fromkeys(("qweight", "qzeros", "scales"), "AWQ or GPTQ"),
    **dict.fromkeys(("weight_zero_point", "weight_g_idx"), PACKED_INTEGERS),
    "g_idx": "GPTQ",
    "pre_quant_scale": "AWQ",
}


def unsupported(subject: str, kind: str) -> Refusal:
    cause = f"its weights are {_DESCRIPTIONS.get(kind, kind)}, which glm-server cannot read"
    return Refusal(subject, cause, "use a GGUF, or a checkpoint in NVFP4, FP8, MXFP8 or BF16")


def check_method(subject: str, config: dict[str, Any]) -> None:
    """Refuses what the config alone gives away. Otherwise each module's tensors decide."""
    quantization = config.get("quantization_config") or {}
    if kind := _BY_METHOD.get(str(quantization.get("quant_method")).lower()):
        raise unsupported(subject, kind)
    if "hybrid_tr3_tail" in config:
        raise unsupported(subject, "EXL3")
    if '"weight_scale_encoding": "csf' in json.dumps(quantization):
        raise unsupported(subject, "CSF")


def kind_of(suffix: str) -> str | None:
    """The quantization that has tensors whose names end so."""
    return "CSF" if "csf" in suffix else _BY_SUFFIX.get(suffix)
