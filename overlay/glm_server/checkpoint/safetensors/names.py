"""transformers' names for the model's modules, and a GGUF's, which the rest of the package uses."""

from __future__ import annotations

import re

_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_PROJECTIONS = "gate", "up", "down"
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.o_proj": "attn_output",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.{it}_proj": f"ffn_{it}" for it in _PROJECTIONS},
    **{f"mlp.shared_experts.{it}_proj": f"ffn_{it}_shexp" for it in _PROJECTIONS},
    **{f"mlp.experts.N.{it}_proj": f"ffn_{it}_exps" for it in _PROJECTIONS},
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
    # Copies of the model's own, which the NextN block shares instead.
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.head": "nextn.shared_head_head",
}
# A module's tensors that are not part of its weights.
BIASES = {
    ("ffn_gate_inp", "e_score_correction_bias"): "exp_probs_b.bias",
    ("indexer.k_norm", "bias"): "indexer.k_norm.bias",
}
_LAYER = re.compile(r"model\.layers\.([0-9]{1,6})\.(?:(mlp\.experts)\.([0-9]{1,6})\.)?(.+)")


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.match(name)) else None


def translate(module: str) -> tuple[str, str, int | None] | None:
    """A GGUF's prefix for the layer and name for the module, and its number if it is an expert."""
    if not (match := _LAYER.fullmatch(module)):
        return ("", _ENDS[module], None) if module in _ENDS else None
    layer, experts, number, rest = match.groups()
    role = _IN_A_LAYER.get(f"{experts}.N.{rest}" if experts else rest)
    return (f"blk.{int(layer)}.", role, int(number) if experts else None) if role else None


def name_in_file(name: str) -> str:
    """The way back, for messages."""
    modules = {role: module for module, role in (_ENDS | _IN_A_LAYER).items()}
    modules |= dict.fromkeys(("attn_k_b", "attn_v_b"), modules["attn_kv_b"])
    match = re.fullmatch(r"(?:blk\.([0-9]+)\.)?((.+)\.(\w+))", name)
    assert match
    layer, whole, role, suffix = match.groups()
    role, suffix = next((key for key, it in BIASES.items() if it == whole), (role, suffix))
    return f"model.layers.{layer}." * (layer is not None) + f"{modules[role]}.{suffix}"
