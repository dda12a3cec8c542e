"""The cache pool on a CPU, where a float32 model keeps float32 index keys for exact comparison."""

from __future__ import annotations

import torch
from sglang.srt.mem_cache.index_key_cache import IndexKeyCache
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool


class _UnscaledKeys(IndexKeyCache):
    def _buffer_shape(self, num_pages: int) -> tuple[int, int]:
        return num_pages, self.pool.page_size * self.pool.index_head_dim


class CpuPool(DSATokenToKVPool):
    def _create_index_key_cache(self) -> IndexKeyCache:
        if self.dtype != torch.float32:
            return super()._create_index_key_cache()
        self.index_k_with_scale_buffer_dtype = torch.float32
        return _UnscaledKeys(self, self.index_buf_size)
