"""Which tensors a config calls for, and why any other tensor in the file can be skipped."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.scales import check_scale, owner_of, scale_of
from glm_server.checkpoint.tensors import TensorInfo

Shape = tuple[int, ...]
FOR_QUANTIZED_ACTIVATIONS = "they are for quantized activations, and ours stay in bfloat16"


@dataclass(frozen=True)
class TensorCheck:
    file: str
    tensors: Mapping[str, TensorInfo]
    config: ModelConfig
    remedy: str
    name_in_file: Callable[[str], str] = str

    def skipped(self) -> dict[str, str]:
        """Refuses a missing, misshapen or unknown tensor. Says why each unused one is skipped."""
        self._check_shapes(expected := _expected_shapes(self.config, self.tensors))
        skipped = {}
        for name, tensor in self.tensors.items():
            owner = owner_of(name, self.tensors) or tensor
            if owner.name not in expected:
                if not (reason := _reason_to_skip(owner.name, self.config)):
                    raise unknown_tensor(owner.file, self.name_in_file(owner.name))
                skipped[name] = reason
            elif name.endswith(".input_scale"):
                skipped[name] = FOR_QUANTIZED_ACTIVATIONS
        return skipped

    def nextn_fault(self) -> Refusal | None:
        """Why the model cannot draft, if it cannot."""
        layer = self.config.num_hidden_layers
        if not any(name.startswith(f"blk.{layer}.") for name in self.tensors):
            return Refusal(self.file, "has no NextN block to draft with", "leave out --mtp")
        try:
            self._check_shapes(_layer(self.config, layer, self.tensors))
        except Refusal as refusal:
            return refusal
        return None

    def _check_shapes(self, expected: dict[str, Shape]) -> None:
        if missing := [name for name in expected if name not in self.tensors]:
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            cause = f"the tensor {self.name_in_file(missing[0])} is missing{more}"
            raise Refusal(self.file, cause, self.remedy)
        for name, shape in expected.items():
            if (tensor := self.tensors[name]).shape != shape:
                found = f"tensor {self.name_in_file(name)} has the shape {tensor.shape}"
                raise Refusal(tensor.file, f"{found}; the metadata calls for {shape}", self.remedy)
            if scale := scale_of(name, self.tensors):
                check_scale(scale, tensor)


def unknown_tensor(file: str, name: str) -> Refusal:
    cause = f"the tensor {name} has no place in GLM-5, and ignoring it could change answers"
    return Refusal(file, cause, "use another quant of this model, or upgrade glm-server")


def _expected_shapes(config: ModelConfig, present: Mapping[str, TensorInfo]) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {
        "token_embd.weight": (config.vocab_size, config.hidden_size),
        "output_norm.weight": (config.hidden_size,),
    }
    if not config.tie_word_embeddings:
        shapes["output.weight"] = shapes["token_embd.weight"]
    for layer in range(config.num_hidden_layers):
        shapes |= _layer(config, layer, present)
    return shapes


def _layer(config: ModelConfig, layer: int, present: Mapping[str, TensorInfo]) -> dict[str, Shape]:
    block, hidden = f"blk.{layer}.", config.hidden_size
    own = _attention(config) | _key_value_expansion(config, block, present)
    if config.runs_indexer(layer):
        own |= _indexer(config)
    if layer < config.first_k_dense_replace:
        own |= _feed_forward("", (config.intermediate_size, hidden))
    else:
        own |= _experts(config, fused=f"{block}ffn_gate_up_exps.weight" in present)
    if layer == config.num_hidden_layers:
        own |= {
            f"nextn.{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")
        }
        own["nextn.eh_proj.weight"] = (hidden, 2 * hidden)
    return {block + name: shape for name, shape in own.items()}


def _attention(config: ModelConfig) -> dict[str, Shape]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    return {
        "attn_norm.weight": (hidden,),
        "ffn_norm.weight": (hidden,),
        "attn_q_a.weight": (config.q_lora_rank, hidden),
        "attn_q_a_norm.weight": (config.q_lora_rank,),
        "attn_q_b.weight": (heads * query_size, config.q_lora_rank),
        "attn_kv_a_mqa.weight": (config.kv_lora_rank + config.qk_rope_head_dim, hidden),
        "attn_kv_a_norm.weight": (config.kv_lora_rank,),
        "attn_output.weight": (hidden, heads * config.v_head_dim),
    }


def has_split_expansion(block: str, present: Mapping[str, TensorInfo]) -> bool:
    """Whether to read `attn_k_b` and `attn_v_b`, rather than the fused `attn_kv_b`."""
    halves = all(f"{block}attn_{half}_b.weight" in present for half in "kv")
    return halves or f"{block}attn_kv_b.weight" not in present


def _key_value_expansion(
    config: ModelConfig, block: str, present: Mapping[str, TensorInfo]
) -> dict[str, Shape]:
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    if not has_split_expansion(block, present):
        return {"attn_kv_b.weight": (heads * (config.qk_nope_head_dim + config.v_head_dim), latent)}
    halves = {
        "attn_k_b.weight": (latent, config.qk_nope_head_dim),
        "attn_v_b.weight": (config.v_head_dim, latent),
    }
    flat = {name for name in halves if (half := present.get(block + name)) and len(half.shape) == 2}
    return {
        name: (heads * rows, columns) if name in flat else (heads, rows, columns)
        for name, (rows, columns) in halves.items()
    }


def _indexer(config: ModelConfig) -> dict[str, Shape]:
    heads, size = config.index_n_heads, config.index_head_dim
    return {
        "indexer.attn_q_b.weight": (heads * size, config.q_lora_rank),
        "indexer.attn_k.weight": (size, config.hidden_size),
        "indexer.k_norm.weight": (size,),
        "indexer.k_norm.bias": (size,),
        "indexer.proj.weight": (heads, config.hidden_size),
    }


def _feed_forward(suffix: str, up: Shape) -> dict[str, Shape]:
    return {
        f"ffn_gate{suffix}.weight": up,
        f"ffn_up{suffix}.weight": up,
        f"ffn_down{suffix}.weight": (*up[:-2], up[-1], up[-2]),
    }


def _experts(config: ModelConfig, *, fused: bool) -> dict[str, Shape]:
    count, width, hidden = config.n_routed_experts, config.moe_intermediate_size, config.hidden_size
    shapes = _feed_forward("_exps", (count, width, hidden))
    if fused:
        del shapes["ffn_gate_exps.weight"], shapes["ffn_up_exps.weight"]
        shapes["ffn_gate_up_exps.weight"] = (count, 2 * width, hidden)
    if config.n_shared_experts:
        shapes |= _feed_forward("_shexp", (width * config.n_shared_experts, hidden))
    return shapes | {"ffn_gate_inp.weight": (count, hidden), "exp_probs_b.bias": (count,)}


def _reason_to_skip(name: str, config: ModelConfig) -> str | None:
    if match := re.fullmatch(r"blk\.([0-9]+)\.(.+)", name):
        beyond_trunk, role = int(match[1]) - config.num_hidden_layers, match[2]
        if 0 <= beyond_trunk < config.num_nextn_predict_layers:
            return "the NextN block only drafts tokens"
        if beyond_trunk < 0 and role in _indexer(config):
            return "the layer reuses an earlier selection"
        if beyond_trunk < 0 and role in ("attn_kv_b.weight", "attn_k_b.weight", "attn_v_b.weight"):
            return "the file holds the same weights in another form"
    return None
