"""The model's hyperparameters, from config.json."""

from __future__ import annotations

from dataclasses import replace

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import IMPLIED, MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, ModelConfig
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, MAX_INDEX_TOPK, ROPE
from glm_server.checkpoint.metadata import Metadata

MODEL_TYPE = "glm_moe_dsa"
_LAYER_KINDS = {"F": "full", "full": "full", "S": "shared", "shared": "shared"}


def read_config(keys: Metadata) -> ModelConfig:
    def exactly(key: str, value: int) -> int:
        return keys.integer(key, least=value, most=value)

    if (found := keys.values.get("model_type")) != MODEL_TYPE:
        cause = f"its model_type is {found!r:.60}; only {MODEL_TYPE!r} (GLM-5 to 5.3) is served"
        raise Refusal(
            keys.file, cause, "use a GLM-5 checkpoint, or serve this one with `sglang serve`"
        )
    for key, value in IMPLIED.items():
        if key != "architectures" and keys.values.get(key, value) != value:
            raise keys.invalid(key, f"{value!r}, as in every GLM-5")
    layers = keys.integer("num_hidden_layers", most=MAX_LAYERS)
    experts = keys.integer("n_routed_experts", most=MAX_EXPERTS)
    if experts % (groups := keys.integer("n_group", 1, most=experts)):
        raise keys.invalid("n_group", f"a divisor of {experts}")
    sizes = "vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank"
    more = "qk_nope_head_dim", "v_head_dim", "max_position_embeddings"
    return ModelConfig(
        **{key: keys.integer(key) for key in (*sizes, *more)},
        num_hidden_layers=layers,
        num_nextn_predict_layers=keys.integer("num_nextn_predict_layers", 0, least=0, most=layers),
        first_k_dense_replace=keys.integer("first_k_dense_replace", least=0, most=layers),
        num_attention_heads=keys.integer("num_attention_heads", most=MAX_HEADS),
        kv_lora_rank=exactly("kv_lora_rank", LATENT),
        qk_rope_head_dim=exactly("qk_rope_head_dim", ROPE),
        n_routed_experts=experts,
        num_experts_per_tok=keys.integer("num_experts_per_tok", most=experts),
        n_shared_experts=keys.integer("n_shared_experts", least=0, most=16),
        n_group=groups,
        topk_group=keys.integer("topk_group", groups, most=groups),
        norm_topk_prob=bool(keys.get("norm_topk_prob")),
        routed_scaling_factor=keys.number("routed_scaling_factor"),
        rms_norm_eps=keys.number("rms_norm_eps"),
        index_topk=keys.integer("index_topk", most=MAX_INDEX_TOPK),
        index_n_heads=exactly("index_n_heads", INDEX_HEADS),
        index_head_dim=exactly("index_head_dim", INDEX_DIM),
        rope_theta=_rope_theta(keys),
        tie_word_embeddings=keys.flag("tie_word_embeddings"),
        indexer_types=_indexer_types(keys, layers),
    )


def _rope_theta(keys: Metadata) -> float:
    for key in "rope_parameters", "rope_scaling":
        rope = keys.values.get(key) or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise keys.invalid(key, "no scaling: GLM-5 uses none")
    return replace(keys, values=keys.values | (keys.values.get("rope_parameters") or {})).number(
        "rope_theta"
    )


def _indexer_types(keys: Metadata, layers: int) -> tuple[str, ...]:
    """Listed, or as a pattern, or by a rule, in the order in which transformers looks."""
    every = keys.values.get("index_topk_freq") or 1
    offset = keys.values.get("index_skip_topk_offset", 2)
    by_rule = ["S" if max(layer - offset + 1, 0) % every else "F" for layer in range(layers)]
    key = "indexer_types" if keys.values.get("indexer_types") else "index_topk_pattern"
    kinds = tuple(_LAYER_KINDS.get(it, "") for it in keys.values.get(key) or by_rule)
    if len(kinds) != layers or not all(kinds) or kinds[0] != "full":
        raise keys.invalid(key, f"full or shared for each of {layers} layers, the first full")
    return kinds
