"""The keys, tensors and types of a GLM-5.2 GGUF, or of a toy with the same parts. No torch."""

from __future__ import annotations

import itertools
import string
from dataclasses import dataclass, replace
from typing import Any

from glm_server.checkpoint import full_size

Table = dict[str, tuple[tuple[int, ...], str]]
_MERGES = 321_649

# The types of gate and up, and of down, in the routed experts. The first is unsloth's UD-IQ2_XXS.
MIXES = {"IQ2_XXS": ("IQ2_XXS", "IQ3_XXS"), "Q4_K": ("Q4_K", "Q5_K"), "NVFP4": ("NVFP4", "NVFP4")}


@dataclass(frozen=True)
class SyntheticGguf:
    mix: str = "IQ2_XXS"
    layers: int = full_size.LAYERS
    dense_layers: int = full_size.DENSE_LAYERS
    vocabulary: int = full_size.VOCABULARY
    hidden: int = full_size.HIDDEN
    heads: int = full_size.HEADS
    query_latent: int = full_size.QUERY_LATENT
    experts: int = full_size.EXPERTS
    expert_width: int = full_size.EXPERT_WIDTH
    topk: int = full_size.TOPK

    def as_toy(self) -> SyntheticGguf:
        sizes = {"hidden": 256, "heads": 8, "query_latent": 256, "experts": 16, "topk": 32}
        return replace(self, vocabulary=1024, expert_width=256, mix=self.mix, **sizes)

    def runs_indexer(self, layer: int) -> bool:
        """One layer in four does, and so do the dense ones."""
        return layer < self.dense_layers or (layer - max(self.dense_layers - 1, 0)) % 4 == 0

    def keys(self) -> dict[str, Any]:
        own = {
            "block_count": self.layers,
            "leading_dense_block_count": self.dense_layers,
            "context_length": 1_048_576,
            "embedding_length": self.hidden,
            "feed_forward_length": 6 * self.expert_width,
            "rope.dimension_count": 64,
            "rope.freq_base": 8e6,
            "attention.head_count": self.heads,
            "attention.head_count_kv": 1,
            "attention.key_length": 576,
            "attention.value_length": 512,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
            "attention.q_lora_rank": self.query_latent,
            "attention.kv_lora_rank": 512,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.indexer.head_count": 32,
            "attention.indexer.key_length": 128,
            "attention.indexer.top_k": self.topk,
            "attention.indexer.types": [self.runs_indexer(n) for n in range(self.layers)],
            "expert_count": self.experts,
            "expert_used_count": full_size.CHOICES,
            "expert_shared_count": 1,
            "expert_feed_forward_length": self.expert_width,
            "expert_weights_scale": 2.5,
            "expert_weights_norm": True,
        }
        return {f"glm-dsa.{key}": value for key, value in own.items()}

    def tokenizer_keys(self) -> dict[str, Any]:
        control = ["<|endoftext|>", "<|user|>", "<|observation|>"]
        spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in (1, 2, 3, 4))
        words = map("".join, itertools.chain.from_iterable(spellings))
        tokens = list(itertools.islice(words, self.vocabulary - len(control)))
        pairs = (f"{token[:n]} {token[n:]}" for token in tokens for n in range(1, len(token)))
        own = {
            "model": "gpt2",
            "pre": "glm4",
            "tokens": tokens + control,
            "token_type": [1] * len(tokens) + [3] * len(control),
            "merges": list(itertools.islice(pairs, _MERGES)),
            "eos_token_id": len(tokens),
        }
        return {f"tokenizer.ggml.{key}": value for key, value in own.items()}

    def ends(self) -> Table:
        return self._in_mix(
            {
                "token_embd.weight": ((self.vocabulary, self.hidden), "Q4_K"),
                "output.weight": ((self.vocabulary, self.hidden), "Q4_K"),
                "output_norm.weight": ((self.hidden,), "F32"),
            }
        )

    def layer(self, index: int) -> Table:
        hidden, heads, latent = self.hidden, self.heads, self.query_latent
        own: Table = {
            "attn_norm.weight": ((hidden,), "F32"),
            "attn_q_a.weight": ((latent, hidden), "Q5_K"),
            "attn_q_a_norm.weight": ((latent,), "F32"),
            "attn_q_b.weight": ((heads * 256, latent), "Q8_0"),
            "attn_kv_a_mqa.weight": ((576, hidden), "Q8_0"),
            "attn_kv_a_norm.weight": ((512,), "F32"),
            "attn_k_b.weight": ((heads, 512, 192), "Q8_0"),
            "attn_v_b.weight": ((heads, 256, 512), "Q8_0"),
            "attn_output.weight": ((hidden, heads * 256), "Q5_K"),
            "indexer.attn_q_b.weight": ((4096, latent), "Q8_0"),
            "indexer.attn_k.weight": ((128, hidden), "Q8_0"),
            "indexer.k_norm.weight": ((128,), "F32"),
            "indexer.k_norm.bias": ((128,), "F32"),
            "indexer.proj.weight": ((32, hidden), "F32"),
            "ffn_norm.weight": ((hidden,), "F32"),
        }
        if index < self.dense_layers:
            own |= _feed_forward("", (6 * self.expert_width, hidden), "Q5_K", "Q6_K")
        else:
            own["ffn_gate_inp.weight"] = (self.experts, hidden), "F32"
            own["exp_probs_b.bias"] = (self.experts,), "F32"
            shape = self.expert_width, hidden
            own |= _feed_forward("_exps", (self.experts, *shape), *MIXES[self.mix])
            own |= _feed_forward("_shexp", shape, "Q5_K", "Q6_K")
        return {f"blk.{index}.{name}": entry for name, entry in self._in_mix(own).items()}

    def _in_mix(self, table: Table) -> Table:
        """nvidia's NVFP4 has a scale for each expert's matrix, and leaves all else in BF16."""
        if self.mix != "NVFP4":
            return table
        kept = {
            name: (shape, it if it in ("NVFP4", "F32") else "BF16")
            for name, (shape, it) in table.items()
        }
        scaled = (name.removesuffix("weight") for name in table if "_exps" in name)
        return kept | {f"{stem}scale": ((self.experts,), "F32") for stem in scaled}


def _feed_forward(suffix: str, up: tuple[int, ...], up_type: str, down_type: str) -> Table:
    return {
        f"ffn_gate{suffix}.weight": (up, up_type),
        f"ffn_up{suffix}.weight": (up, up_type),
        f"ffn_down{suffix}.weight": ((*up[:-2], up[-1], up[-2]), down_type),
    }
