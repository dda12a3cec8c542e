"""Sparse latent attention: how its keys are split among programs, and the splits merged."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from glm_server.checkpoint.dimensions import LATENT
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.attention.sparse_kernels import (
    merge_splits_kernel,
    sparse_attention_kernel,
)
from glm_server.kernels.triton.matmul.dense import merged_per_head, per_head
from glm_server.kernels.triton.runtime.launch import (
    Target,
    contiguous_rows,
    launch,
    require_bf16,
    target_of,
)

_MOST_SPLITS = 64
# With this few tokens, the merge is fused into `v_b`, though each token then decodes it again.
_MOST_FUSED_TOKENS, _MOST_FUSED_SPLITS = 8, 32


@dataclass(frozen=True)
class AttentionTile:
    keys: int
    heads: int
    stages: int
    programs_per_multiprocessor: int  # with few tokens, the keys are split to reach this many


def tile_for(target: Target, fp8: bool, heads: int) -> AttentionTile:
    if heads <= 8:
        return AttentionTile(32 if fp8 else 16, 8, 3, 2)
    if not target.has_fp8:  # before SM89, 32 keys by 16 heads run out of registers
        return AttentionTile(32, 8, 3, 2) if fp8 else AttentionTile(16, 16, 3, 2)
    return AttentionTile(32, 16, 3, 2)


def sparse_attention(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, slots: Tensor, scale: float
) -> Tensor:
    parts, log_sums = _in_splits(q_latent, q_rope, (None, None), cache, slots, scale, fused=False)
    return _merged(parts, log_sums, q_latent.dtype)


def attend(
    q_latent: Tensor,
    q_rope: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
    values: PackedMatrix,
) -> Tensor:
    fused, rope = len(slots) <= _MOST_FUSED_TOKENS, (cos_sin, positions.contiguous())
    parts, log_sums = _in_splits(q_latent, q_rope, rope, cache, slots, scale, fused)
    if fused and log_sums is not None:
        return merged_per_head(parts, log_sums, values)
    return per_head(_merged(parts, log_sums, q_latent.dtype), values)


def attend_partial(
    q_latent: Tensor,
    q_rope: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    rope = cos_sin, positions.contiguous()
    parts, log_sums = _in_splits(
        q_latent, q_rope, rope, cache, slots, scale, False, with_log_sums=True
    )
    assert log_sums is not None
    if log_sums.shape[2] == 1:
        return parts[:, :, 0], log_sums[:, :, 0]
    totals = log_sums.new_empty(log_sums.shape[:2])
    return _merged(parts, log_sums, q_latent.dtype, totals), totals


def merge_heads(parts: Tensor, log_sums: Tensor, values: PackedMatrix) -> Tensor:
    parts, log_sums = parts.contiguous(), log_sums.contiguous()
    if len(parts) <= _MOST_FUSED_TOKENS:
        return merged_per_head(parts, log_sums, values)
    return per_head(_merged(parts, log_sums, parts.dtype), values)


def _in_splits(
    q_latent: Tensor,
    q_rope: Tensor,
    rope: tuple[Tensor | None, Tensor | None],
    cache: Tensor,
    slots: Tensor,
    scale: float,
    fused: bool,
    with_log_sums: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention over each split of the keys, [T, H, splits, 512], and its log-sum-exp."""
    require_bf16(q_latent)
    (tokens, heads, _), topk = q_latent.shape, slots.shape[1]
    target, q_latent, q_rope = (
        target_of(cache.device),
        contiguous_rows(q_latent),
        contiguous_rows(q_rope),
    )
    tile = tile_for(target, cache.dtype == torch.uint8, min(heads, 8) if fused else heads)
    programs = tokens * triton.cdiv(heads, tile.heads)
    keys = min(tile.keys, max(16, triton.next_power_of_2(topk)))
    wanted = tile.programs_per_multiprocessor * target.multiprocessors // max(programs, 1)
    most = _MOST_FUSED_SPLITS if fused else _MOST_SPLITS
    keys_per_split = keys * triton.cdiv(topk, keys * max(1, min(wanted, most)))
    splits = triton.cdiv(topk, keys_per_split)
    dtype = q_latent.dtype if fused or splits == 1 else torch.float32
    parts = q_latent.new_empty(tokens, heads, splits, LATENT, dtype=dtype)
    with_log_sums = with_log_sums or splits > 1
    log_sums = (
        parts.new_empty(tokens, heads, splits, dtype=torch.float32) if with_log_sums else None
    )
    launch(
        sparse_attention_kernel,
        (programs * splits,),
        *(q_latent, q_rope, *rope, cache, slots.contiguous(), parts, log_sums),
        *(*q_latent.stride()[:2], *q_rope.stride()[:2], cache.stride(0)),
        *(scale * math.log2(math.e), splits, keys_per_split),
        HEADS=heads,
        TOPK=topk,
        BLOCK_HEADS=tile.heads,
        KEYS=keys,
        NATIVE_FP8=target.has_fp8,
        num_warps=4,
        num_stages=tile.stages,
    )
    return parts, log_sums


def _merged(
    parts: Tensor, log_sums: Tensor | None, dtype: torch.dtype, totals: Tensor | None = None
) -> Tensor:
    if log_sums is None:
        return parts[:, :, 0]
    tokens, heads, splits = log_sums.shape
    out = parts.new_empty(tokens, heads, LATENT, dtype=dtype)
    width = 128
    grid, most = (tokens * heads, LATENT // width), 16 if splits <= 16 else _MOST_SPLITS
    launch(merge_splits_kernel, grid, parts, log_sums, out, totals, splits, MOST=most, WIDTH=width)
    return out
