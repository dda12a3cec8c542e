"""The indexer of a safetensors checkpoint, which runs in sglang's own model class."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn


class Indexer(nn.Module):
    """Its parameters are named as in sglang's indexer, so safetensors checkpoints load into it."""

    def __init__(
        self,
        *,
        hidden_size: int,
        index_n_heads: int,
        index_head_dim: int,
        rope_head_dim: int,
        index_topk: int,
        q_lora_rank: int,
        max_position_embeddings: int,
        rope_theta: float,
        rope_scaling: dict[str, Any] | None,
        prefix: str,
        quant_config: Any,
        **_unused: Any,
    ) -> None:
        super().__init__()
        self.topk = index_topk
        self.query_shape = (index_n_heads, index_head_dim)

        def linear(name: str, inputs: int, outputs: int) -> nn.Module:
            return ReplicatedLinear(
                inputs, outputs, bias=False, quant_config=quant_config, prefix=f"{prefix}.{name}"
            )

        self.wq_b = linear("wq_b", q_lora_rank, index_n_heads * index_head_dim)
        self.wk = linear("wk", hidden_size, index_head_dim)
        # These stay in float32, since rounding them to bf16 changes which keys are selected.
        self.weights_proj = nn.Linear(hidden_size, index_n_heads, bias=False, dtype=torch.float32)
        self.k_norm = nn.LayerNorm(index_head_dim, dtype=torch.float32)
        self.rotary_emb = get_rope(
            rope_head_dim,
            rotary_dim=rope_head_dim,
            max_position=max_position_embeddings,
            base=rope_theta,
            rope_scaling=rope_scaling,
            is_neox_style=False,
        )

    def forward(
        self, x: Tensor, q_lora: Tensor, positions: Tensor, forward_batch: Any, layer_id: int
    ) -> Tensor:
        backend = get_attn_backend()
        cos_sin = self.rotary_emb.cos_sin_cache
        backend.store_index_keys(
            layer_id, forward_batch, self.wk(x)[0], self.k_norm, cos_sin, positions
        )
        queries = self.wq_b(q_lora)[0].unflatten(1, self.query_shape)
        head_weights = self.weights_proj(x.float())
        selection: Tensor = backend.select_keys(
            layer_id, queries, head_weights, cos_sin, positions, self.topk
        )
        return selection
