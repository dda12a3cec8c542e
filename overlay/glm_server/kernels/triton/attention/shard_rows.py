"""Which of the selected keys one shard of the cache holds."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, target_of
from glm_server.kernels.triton.runtime.primitives import power_of_2
from glm_server.planning.geometry import shard_page


def shard_rows_of(slots: Tensor, shard: int, shards: int) -> Tensor:
    rows, some = slots.new_empty(slots.shape), 64 if target_of(slots.device).interpreted else 1
    launch(
        shard_rows_kernel,
        (triton.cdiv(len(slots), some),),
        *(slots.contiguous(), rows, len(slots), shard),
        SHARDS=shards,
        PAGE_ROWS=shard_page(shards),
        TOPK=slots.shape[1],
        TOKENS=some,
        num_warps=8,
    )
    return rows


@triton.jit(do_not_specialize=["tokens", "shard"])
def shard_rows_kernel(
    slots: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    shard: tl.tensor,
    SHARDS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    TOPK: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The others' keys become padding, from the end backwards, so each place is written once."""
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    key = tl.arange(0, power_of_2(TOPK))[None, :]
    inside = (token < tokens) & (key < TOPK)
    slot = tl.load(slots + token * TOPK + key, inside, -1)
    is_own = (slot >= 0) & (slot % 64 % SHARDS == shard)
    so_far = tl.cumsum(is_own.to(tl.int32), 1)
    place = tl.where(is_own, so_far - 1, TOPK - 1 - (key - so_far))
    row = tl.where(is_own, slot // 64 * PAGE_ROWS + slot % 64 // SHARDS, -1)
    tl.store(rows + token * TOPK + place, row, inside)
