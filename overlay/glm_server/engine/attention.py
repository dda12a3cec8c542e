"""The `sm120_sparse_mla` backend: cache writes, key selection and sparse attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from torch import Tensor, nn

from glm_server.checkpoint.config import KV_LORA_RANK, ROPE_DIM
from glm_server.engine.device_ops import ops
from glm_server.planning.budget import FP8_ROW_BYTES
from glm_server.status import report_progress


@dataclass
class _Step:
    requests: Tensor  # each token's row of the slot table
    max_length: int
    selection: Tensor | None = None
    slots: Tensor | None = None  # of `selection`, for the layers that share it


class SparseMlaBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.kv_cache_dtype = runner.kv_cache_dtype
        self._is_fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
        report_progress("Warming up")
        width = self.token_to_kv_pool.kv_cache_dim
        if width != (FP8_ROW_BYTES if self._is_fp8 else KV_LORA_RANK + ROPE_DIM):
            raise RuntimeError(f"the kernels cannot read {runner.kv_cache_dtype} rows of {width}")

    def support_triton(self) -> bool:
        return torch.cuda.is_available()

    def shared_read_ends(self, fm: Any) -> Any:
        # Every layer reads the slot table, so the scheduler must leave it until the step is over.
        return SharedReadEnds.UNKNOWN

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_idle():
            return
        requests = forward_batch.req_pool_indices
        if not forward_batch.forward_mode.is_decode():
            tokens = len(forward_batch.positions)
            requests = requests.repeat_interleave(forward_batch.extend_seq_lens, output_size=tokens)
        self._step = _Step(requests, int(forward_batch.seq_lens_cpu.max()))

    def store_index_keys(
        self,
        layer_id: int,
        forward_batch: Any,
        keys: Tensor,
        norm: nn.LayerNorm,
        cos_sin: Tensor,
        positions: Tensor,
    ) -> None:
        cache = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
        ops().store_index_keys(
            cache, forward_batch.out_cache_loc, keys, norm.weight, norm.bias, cos_sin, positions
        )

    def select_keys(
        self,
        layer_id: int,
        queries: Tensor,
        head_weights: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        topk: int,
    ) -> Tensor:
        """Positions, not slots: a selection also travels to other stages, with other pools."""
        return ops().select_keys(
            queries,
            head_weights,
            cos_sin,
            positions,
            self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id),
            self.req_to_token_pool.req_to_token,
            self._step.requests,
            self._step.max_length,
            topk,
        )

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        *,
        q_rope: Tensor,
        k_rope: Tensor,
        topk_indices: Tensor,
    ) -> Tensor:
        cache = self.token_to_kv_pool.get_key_buffer(layer.layer_id).squeeze(1)
        if self._is_fp8:
            cache = cache.view(torch.uint8)
        if save_kv_cache:
            ops().store_latent(cache, forward_batch.out_cache_loc, k.squeeze(1), k_rope.squeeze(1))
        return ops().sparse_attention(q, q_rope, cache, self._slots_of(topk_indices), layer.scaling)

    forward_decode = forward_extend

    def _slots_of(self, selection: Tensor) -> Tensor:
        step = self._step
        if step.slots is None or step.selection is not selection:
            step.selection = selection
            step.slots = ops().locate(selection, self.req_to_token_pool.req_to_token, step.requests)
        return step.slots
