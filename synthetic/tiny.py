"""Small random GLM-5 models: a transformers model as the oracle, and a GGUF of the same weights."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from glm_server.checkpoint.quant_types import GGUF_TYPES, QuantType
from glm_server.kernels.samples import random_blocks
from synthetic.gguf_writer import gguf_metadata, gguf_tensors, write_gguf
from synthetic.tokenizer import build_tokenizer

TOP_K = 16
# For checks in bf16, where rounding flips a few choices. Among this many, that moves a logprob by
# a median of 0.07, and a wrong selection moves it by 0.6. Among 16 it is 0.45 against 0.95.
WIDE_TOP_K = 128
VOCABULARY = 520  # sglang pads it, unevenly across two ranks


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(VOCABULARY), k=length)


def tiny_config(**changes: Any) -> GlmMoeDsaConfig:
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 512,
        "moe_intermediate_size": 512,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "index_topk": TOP_K,
        "indexer_types": ["full", "shared", "full", "shared"],
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,  # transformers fixes this value for the two latent norms
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    return GlmMoeDsaConfig(**fields | changes)


def random_model(config: GlmMoeDsaConfig) -> GlmMoeDsaForCausalLM:
    torch.manual_seed(0)
    model = GlmMoeDsaForCausalLM(config).eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if name.endswith("bias"):
            values.normal_(0, 0.2)
        elif "norm" in name:
            values.uniform_(2, 4)  # sharp attention, so that a wrong key shows
    return model


@dataclass
class Tiny:
    oracle: GlmMoeDsaForCausalLM
    metadata: dict
    tensors: dict

    def write(self, path: Path, tensors_per_shard: int = 0) -> Path:
        return write_gguf(path, self.metadata, self.tensors, tensors_per_shard)

    def logprobs(self, ids: Sequence[int]) -> torch.Tensor:
        """Of each token after the first, given those before it."""
        batch = torch.tensor([ids])
        scores = self.oracle(batch).logits[0, :-1].log_softmax(-1)
        return scores.gather(1, batch[0, 1:, None])[:, 0]


def mixed_model(types: Sequence[str] = tuple(GGUF_TYPES), **changes: Any) -> Tiny:
    """Each tensor has the next of `types` that fits it, and each layer has another layout."""
    model = random_model(tiny_config(**changes))
    views = gguf_tensors(model.state_dict(), model.config)
    if model.config.tie_word_embeddings:
        del views["output.weight"]
    for name in ("blk.2.attn_k_b", "blk.2.attn_v_b", "blk.3.ffn_gate_exps", "blk.3.ffn_up_exps"):
        del views[f"{name}.weight"]
    layers = model.model.layers
    views["blk.2.attn_kv_b.weight"] = layers[2].self_attn.kv_b_proj.weight.numpy()
    views["blk.3.ffn_gate_up_exps.weight"] = layers[3].mlp.experts.gate_up_proj.numpy()

    rotation = [GGUF_TYPES[name] for name in types]
    tensors = {name: _encode(name, view, rotation) for name, view in views.items()}
    for name, view in views.items():
        if tensors[name][1] == gguf.GGMLQuantizationType.NVFP4:
            tensors |= _scale(name, view)
    for name in ("blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight"):
        blocks, quant = tensors[name]
        tensors[name] = blocks.reshape(-1, blocks.shape[-1]), quant
    return Tiny(model, gguf_metadata(model.config, build_tokenizer()), tensors)


def _encode(
    name: str, view: np.ndarray, rotation: list[QuantType]
) -> tuple[np.ndarray, gguf.GGMLQuantizationType]:
    """Draws the tensor's bytes, and gives the oracle what `gguf` reads from them."""
    if view.ndim == 1 or "ffn_gate_inp" in name:
        return view, gguf.GGMLQuantizationType.F32
    columns = view.shape[-1]
    quant = next(quant for quant in rotation if columns % quant.block_weights == 0)
    rotation.append(rotation.pop(rotation.index(quant)))
    blocks = random_blocks(quant, 1, view.size // columns, columns, torch.device("cpu")).numpy()
    kind = gguf.GGMLQuantizationType[quant.name]
    view[...] = gguf.dequantize(blocks[0], kind).reshape(view.shape)
    return blocks.reshape(*view.shape[:-1], -1), kind


def _scale(name: str, view: np.ndarray) -> dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]:
    """Scales the oracle's weights, and returns what llama.cpp's converter would store for that."""
    scales = torch.empty(len(view) if "_exps" in name else 1).uniform_(0.4, 0.8).numpy()
    view *= scales.reshape(-1, *[1] * (view.ndim - 1))
    stem, kind = name.removesuffix(".weight"), gguf.GGMLQuantizationType.F32
    return {f"{stem}.scale": (scales, kind), f"{stem}.input_scale": (scales + 9, kind)}
