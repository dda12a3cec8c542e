"""The model's hyperparameters, from a GGUF's metadata."""

from __future__ import annotations

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, ModelConfig
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, MAX_INDEX_TOPK, ROPE
from glm_server.checkpoint.metadata import Metadata

ARCHITECTURE = "glm-dsa"
_SIGMOID = 2


def check_architecture(metadata: Metadata) -> None:
    found = metadata.text("general.architecture")
    if found != ARCHITECTURE:
        raise Refusal(
            metadata.file,
            f"its architecture is {found[:60]!r}; only {ARCHITECTURE!r} (GLM-5 to 5.3) is served",
            "use a GLM-5 GGUF, or serve this one with llama.cpp",
        )


def trunk_layers(keys: Metadata) -> int:
    blocks = keys.integer("block_count", most=MAX_LAYERS)
    return blocks - keys.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)


def read_config(
    keys: Metadata, *, vocab_size: int, tied: bool, indexer_types: tuple[str, ...]
) -> ModelConfig:
    def exactly(key: str, value: int, default: int | None = None) -> int:
        return keys.integer(key, default, least=value, most=value)

    exactly("expert_gating_func", _SIGMOID, _SIGMOID)
    if keys.text("rope.scaling.type", "none") != "none":
        raise keys.invalid("rope.scaling.type", "'none': GLM-5 uses no rope scaling")
    layers = trunk_layers(keys)
    experts = keys.integer("expert_count", most=MAX_EXPERTS)
    groups = keys.integer("expert_group_count", 1, least=0, most=experts) or 1
    if experts % groups:
        raise keys.invalid("expert_group_count", f"a divisor of {experts}")
    # Files from before llama.cpp cached the latent have no `_mla` keys. They store the head sizes
    # in the keys without that suffix.
    per_head = "attention.key_length_mla" not in keys and keys.get(
        "attention.key_length", 0
    ) not in (0, LATENT + ROPE)
    suffix = "" if per_head else "_mla"
    return ModelConfig(
        vocab_size=exactly("vocab_size", vocab_size, vocab_size),
        hidden_size=keys.integer("embedding_length"),
        intermediate_size=keys.integer("feed_forward_length"),
        moe_intermediate_size=keys.integer("expert_feed_forward_length"),
        num_hidden_layers=layers,
        num_nextn_predict_layers=keys.integer("block_count") - layers,
        first_k_dense_replace=keys.integer("leading_dense_block_count", least=0, most=layers),
        num_attention_heads=keys.integer("attention.head_count", most=MAX_HEADS),
        q_lora_rank=keys.integer("attention.q_lora_rank"),
        kv_lora_rank=exactly("attention.kv_lora_rank", LATENT),
        qk_nope_head_dim=keys.integer(f"attention.key_length{suffix}", least=ROPE + 1) - ROPE,
        qk_rope_head_dim=exactly("rope.dimension_count", ROPE),
        v_head_dim=keys.integer(f"attention.value_length{suffix}"),
        n_routed_experts=experts,
        num_experts_per_tok=keys.integer("expert_used_count", most=experts),
        n_shared_experts=keys.integer("expert_shared_count", least=0, most=16),
        n_group=groups,
        topk_group=keys.integer("expert_group_used_count", groups, least=0, most=groups) or groups,
        norm_topk_prob=keys.flag("expert_weights_norm"),
        routed_scaling_factor=keys.number("expert_weights_scale"),
        rms_norm_eps=keys.number("attention.layer_norm_rms_epsilon"),
        index_topk=keys.integer("attention.indexer.top_k", most=MAX_INDEX_TOPK),
        index_n_heads=exactly("attention.indexer.head_count", INDEX_HEADS),
        index_head_dim=exactly("attention.indexer.key_length", INDEX_DIM),
        max_position_embeddings=keys.integer("context_length"),
        rope_theta=keys.number("rope.freq_base"),
        tie_word_embeddings=tied,
        indexer_types=indexer_types,
    )
