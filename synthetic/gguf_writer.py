"""Writes a transformers GLM-5 model as a GGUF, in the layout of llama.cpp's converter."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

Tensors = dict[str, np.ndarray]
Encoded = Mapping[str, tuple[np.ndarray, GGMLQuantizationType]]


def gguf_tensors(state: Mapping[str, Any], config: Any) -> Tensors:
    """Views of a float32 state dict, under GGUF's names. The NextN block follows the last layer."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, config.num_hidden_layers + 1)
    tensors = {}
    for name, value in state.items():
        for part, array in _converted(name, value.detach().numpy(), config).items():
            tensors[names.get_name(part, try_suffixes=(".weight", ".bias"))] = array
    return tensors


def _converted(name: str, array: np.ndarray, config: Any) -> Tensors:
    if name.endswith("kv_b_proj.weight"):
        heads = array.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if name.endswith("experts.gate_up_proj"):
        halves = zip(("gate", "up"), np.split(array, 2, axis=1), strict=True)
        return {f"{name.replace('gate_up', half)}.weight": values for half, values in halves}
    renamed = name.replace(
        "experts.down_proj", "experts.down_proj.weight", 1 if array.ndim == 3 else 0
    )
    return {renamed.replace("correction_bias", "correction.bias"): array}


def gguf_metadata(config: Any, tokenizer: Any, nextn_layers: int = 0) -> dict[str, Any]:
    model = {
        "block_count": config.num_hidden_layers + nextn_layers,
        "nextn_predict_layers": nextn_layers,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": config.first_k_dense_replace,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "attention.indexer.types": [kind == "full" for kind in config.indexer_types],
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
    }
    prefixed = {f"glm-dsa.{key}": value for key, value in model.items()}
    return (
        {"general.architecture": "glm-dsa"} | prefixed | _vocabulary(tokenizer, config.vocab_size)
    )


def _vocabulary(tokenizer: Any, size: int) -> dict[str, Any]:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (size - len(tokens))
    for index, added in tokenizer.added_tokens_decoder.items():
        kinds[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "glm4",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.eos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eot_token_id": tokens.index("<|user|>"),
        "tokenizer.ggml.eom_token_id": tokens.index("<|observation|>"),
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Encoded, tensors_per_shard: int = 0
) -> Path:
    """Quantized tensors are given as their bytes. Returns the first file."""
    keys = dict(metadata)
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture"), split_max_tensors=tensors_per_shard
    )
    if alignment := keys.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, quant) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=quant)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.format_shard_names(path)[0])
