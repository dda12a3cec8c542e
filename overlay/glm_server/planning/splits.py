"""Which tensor-parallel sizes a model allows."""

from __future__ import annotations

from glm_server.checkpoint.local import Model
from glm_server.checkpoint.model import GgufModel
from glm_server.errors import Refusal

_SCALE_BLOCK = 128  # of FP8 checkpoints, and what the NVFP4 kernels need


def why_not_split(model: Model, tp: int) -> str | None:
    config = model.config
    if config.num_attention_heads % tp:
        return f"{config.num_attention_heads} attention heads do not divide by {tp}"
    if tp > config.n_routed_experts:
        return f"sglang needs no more ranks than the {config.n_routed_experts} experts"
    if not isinstance(model, GgufModel):
        block = _SCALE_BLOCK if any("scale" in name for name in model.tensors) else 1
        width = config.moe_intermediate_size
        return (
            f"experts of width {width} do not divide into whole blocks"
            if width % (tp * block)
            else None
        )
    for name, tensor in model.tensors.items():
        splits_columns = ".ffn_down" in name or ".attn_output" in name
        columns, quant = tensor.shape[-1], tensor.type
        if splits_columns and name not in model.skipped and columns % (tp * quant.block_weights):
            return f"the {columns} columns of {name} are not {tp} runs of whole {quant.name} blocks"
    return None


def possible_splits(model: Model) -> list[int]:
    sizes = range(1, model.config.num_attention_heads + 1)
    return [tp for tp in sizes if why_not_split(model, tp) is None]


def check_split(model: Model, tp: int) -> None:
    if reason := why_not_split(model, tp):
        sizes = ", ".join(map(str, possible_splits(model)))
        raise Refusal(model.files[0], f"--tp {tp} cannot split it: {reason}", f"use --tp {sizes}")
