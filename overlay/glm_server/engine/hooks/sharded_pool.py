"""Shrinks sglang's pools for --cache-shards.

sglang allocates pages as usual, but each rank stores only its own rows of each page.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from glm_server.planning.geometry import PAGE, shard_page
from glm_server.serving.settings import engine_settings


def shard_count() -> int:
    return engine_settings().cache_shards or 1


def _per_shard(amount: int) -> int:
    """This rank's part of some rows or bytes of the attention cache."""
    return -(-amount * shard_page(shard_count()) // PAGE)


@contextmanager
def _sized(pool: Any, size: int) -> Iterator[None]:
    whole, pool.size = pool.size, size
    try:
        yield
    finally:
        pool.size = whole


def bytes_per_token(original: Callable[..., int], sizer: Any, setup: Any, layers: int) -> int:
    whole = original(sizer, setup, layers)
    if shard_count() == 1:
        return whole
    keys: int = sizer._compute_dsa_indexer_cell_size(kvc=setup, num_layers=layers)
    return keys + _per_shard(whole - keys)


def create_buffers(original: Callable[[Any], None], pool: Any) -> None:
    with _sized(pool, _per_shard(pool.size + pool.page_size) - pool.page_size):
        original(pool)


def host_bytes_per_token(original: Callable[[Any], int], pool: Any) -> int:
    return _per_shard(original(pool))


def create_host_buffer(original: Callable[[Any], Tensor], pool: Any) -> Tensor:
    with _sized(pool, _per_shard(pool.size)):
        return original(pool)


def copy_pages(
    original: Callable[..., None], *, src_indices: Tensor, dst_indices: Tensor, **options: Any
) -> None:
    """Copies whole pages to or from the RAM cache, mapping slots to this shard's rows."""
    if shard_count() > 1:
        rows = options["page_size"] = shard_page(shard_count())
        kept = (it[it % PAGE < rows] for it in (src_indices, dst_indices))
        src_indices, dst_indices = (it // PAGE * rows + it % PAGE for it in kept)
    original(src_indices=src_indices, dst_indices=dst_indices, **options)
