"""The cache pool on a CPU, where a float32 model keeps float32 index keys for exact comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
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


def index_keys_in_ram(original: Callable[..., Any], pool: Any, **options: Any) -> Any:
    """Tells sglang's RAM cache, which stores raw bytes, the size of a float32 index key."""
    declared = original(pool, **options)
    if pool.dtype != torch.float32:
        return declared
    size = pool.index_head_dim * torch.float32.itemsize
    return replace(
        declared, storage_info=replace(declared.storage_info, bytes_per_token_per_layer=size)
    )
