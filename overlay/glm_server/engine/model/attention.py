"""The `sm120_sparse_mla` backend, which tells our decoder where a step's caches are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import maybe_create_verify_mask
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from glm_server.base.status import report_progress
from glm_server.checkpoint.dimensions import LATENT, ROPE
from glm_server.model.step import Step
from glm_server.planning.geometry import FP8_ROW_BYTES

ATTENTION_BACKEND = "sm120_sparse_mla"


@dataclass
class _Metadata:
    requests: Tensor  # each token's row of the slot table
    max_length: int
    # Each request's new tokens and total length; empty except in a prefill.
    spans: Sequence[tuple[int, int]]


class SparseMlaBackend(AttentionBackend):
    supports_draft_extend_graph = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.req_to_token_pool = runner.req_to_token_pool
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.max_context_len = self.req_to_token_pool.req_to_token.shape[1]
        self._drafts = get_spec().speculative_num_draft_tokens or 0
        # A chain of drafts needs no mask, but unless we supply one, sglang fills a mask as long as
        # the context.
        self._unread_mask = maybe_create_verify_mask(
            is_draft_runner=runner.is_draft_worker,
            skip_prefill=False,
            max_bs=len(self.req_to_token_pool.req_to_token),
            max_context_len=self.max_context_len,
            num_draft_tokens=self._drafts,
            device=runner.device,
            is_read=False,
        )
        self._is_fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
        report_progress("Preparing the workers")
        width = self.token_to_kv_pool.kv_cache_dim
        if width != (FP8_ROW_BYTES if self._is_fp8 else LATENT + ROPE):
            raise RuntimeError(f"the kernels cannot read {runner.kv_cache_dtype} rows of {width}")

    @property
    def verify_mask(self) -> Any:
        return self._unread_mask

    def support_triton(self) -> bool:
        return torch.cuda.is_available()

    def shared_read_ends(self, fm: Any) -> Any:
        # Every layer reads the slot table, so the scheduler must not change it during a step.
        return SharedReadEnds.UNKNOWN

    def init_forward_metadata(self, forward_batch: Any) -> None:
        lengths = forward_batch.seq_lens_cpu
        is_known = lengths is not None and len(lengths)
        # `seq_lens` does not count draft tokens.
        longest = int(lengths.max()) + self._drafts if is_known else self.max_context_len
        self._set_metadata(forward_batch, min(longest, self.max_context_len))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: a graph derives its metadata from the runner's static buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if in_capture:
            report_progress(f"Capturing CUDA graphs: batch size {forward_batch.batch_size}")

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        # Only a bound: the kernels read each request's real length on the device.
        self._set_metadata(forward_batch, self.max_context_len)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: Any) -> None:
        """Nothing to update: a chain of drafts needs no mask."""

    def _set_metadata(self, batch: Any, max_length: int) -> None:
        mode, requests = batch.forward_mode, batch.req_pool_indices
        spans = []
        if mode.is_target_verify() or mode.is_draft_extend_v2():
            requests = requests.repeat_interleave(len(batch.positions) // len(requests))
        elif not mode.is_decode_or_idle():
            tokens = len(batch.positions)
            counts, cached = batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu
            spans = [(new, old + new) for new, old in zip(counts, cached, strict=True)]
            requests = requests.repeat_interleave(batch.extend_seq_lens, output_size=tokens)
        self._metadata = _Metadata(requests, max_length, spans)

    def step_of(self, batch: Any, positions: Tensor) -> Step:
        table, metadata = self.req_to_token_pool.req_to_token, self._metadata
        tokens = positions, batch.out_cache_loc, metadata.requests
        return Step(*tokens, table, metadata.max_length, self, bool(metadata.spans), metadata.spans)

    def latents(self, layer: int) -> Tensor:
        cache: Tensor = self.token_to_kv_pool.get_key_buffer(layer).squeeze(1)
        return cache.view(torch.uint8) if self._is_fp8 else cache

    def index_keys(self, layer: int) -> Tensor:
        cache: Tensor = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer)
        return cache
