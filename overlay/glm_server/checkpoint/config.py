"""The model's hyperparameters, under transformers' field names."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

MAX_LAYERS = MAX_EXPERTS = MAX_HEADS = 1024

# True of every release, and recorded in no GGUF.
IMPLIED = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "hidden_act": "silu",
    "attention_bias": False,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    moe_intermediate_size: int
    num_hidden_layers: int
    num_nextn_predict_layers: int
    first_k_dense_replace: int
    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    n_routed_experts: int
    num_experts_per_tok: int
    n_shared_experts: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    rms_norm_eps: float
    index_topk: int
    index_n_heads: int
    index_head_dim: int
    max_position_embeddings: int
    rope_theta: float
    tie_word_embeddings: bool
    indexer_types: tuple[str, ...]

    def runs_indexer(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers or self.indexer_types[layer] == "full"

    def as_transformers(self) -> dict[str, Any]:
        fields = asdict(self)
        theta = fields.pop("rope_theta")
        derived = {
            "num_key_value_heads": self.num_attention_heads,
            "head_dim": self.qk_rope_head_dim,
            "rope_parameters": {"rope_type": "default", "rope_theta": theta},
            "indexer_types": list(self.indexer_types),
        }
        return IMPLIED | fields | derived
