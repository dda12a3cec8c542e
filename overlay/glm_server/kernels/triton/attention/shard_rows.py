"""Which of the selected keys one shard of the cache holds."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.kernels.triton.runtime.primitives import power_of_2
from glm_server.planning.geometry import shard_page


def shard_rows_of(slots: Tensor, shard: int, shards: int) -> Tensor:
    rows = slots.new_empty(slots.shape)
    launch(
        shard_rows_kernel,
        (len(slots),),
        *(slots.contiguous(), rows, shard),
        SHARDS=shards,
        PAGE_ROWS=shard_page(shards),
        TOPK=slots.shape[1],
        num_warps=8,
    )
    return rows


@triton.jit(do_not_specialize=["shard"])
def shard_rows_kernel(
    slots: tl.tensor,
    rows: tl.tensor,
    shard: tl.tensor,
    SHARDS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TOPK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Other shards' keys become -1, filled in from the end, so each entry is written once."""
    await_inputs(OVERLAP)
    token, key = tl.program_id(0).to(tl.int64), tl.arange(0, power_of_2(TOPK))
    inside = key < TOPK
    slot = tl.load(slots + token * TOPK + key, inside, -1)
    is_own = (slot >= 0) & (slot % 64 % SHARDS == shard)
    so_far = tl.cumsum(is_own.to(tl.int32))
    place = tl.where(is_own, so_far - 1, TOPK - 1 - (key - so_far))
    row = tl.where(is_own, slot // 64 * PAGE_ROWS + slot % 64 // SHARDS, -1)
    tl.store(rows + token * TOPK + place, row, inside)
