"""The factors that llama.cpp's converter stores beside NVFP4 weights, as `NAME.scale`."""

from __future__ import annotations

from collections.abc import Mapping

from glm_server.base.errors import Refusal
from glm_server.checkpoint.tensors import TensorInfo


def scale_of(name: str, tensors: Mapping[str, TensorInfo]) -> TensorInfo | None:
    return tensors.get(f"{name.removesuffix('.weight')}.scale")


def owner_of(name: str, tensors: Mapping[str, TensorInfo]) -> TensorInfo | None:
    """The weights that a `.scale` or an `.input_scale` belongs to."""
    stem, _, kind = name.rpartition(".")
    return tensors.get(f"{stem}.weight") if kind in ("scale", "input_scale") else None


def check_scale(scale: TensorInfo, weights: TensorInfo) -> None:
    if weights.type.name != "NVFP4":
        cause = f"{scale.name} scales {weights.type.name} weights, and only NVFP4 can be scaled"
        raise Refusal(scale.file, cause, "use the NVFP4 file that this one was made from")
    count = weights.shape[0] if "_exps" in weights.name else 1
    if scale.type.name != "F32" or scale.shape not in ((1,), (count,)):
        cause = f"{scale.name} is {scale.type.name} {scale.shape}, where F32 ({count},) is needed"
        raise Refusal(scale.file, cause, "convert the model again")
