"""Sparse latent attention.

Keys are the M side of each dot and heads the N side, so eight heads need no padding. Each of four
warps owns a quarter of the latent, which is also what one fp8 scale covers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.caches import LATENT
from glm_server.kernels.triton_ops.launch import Target, launch, rows_of, target_of
from glm_server.kernels.triton_ops.primitives import dot, from_e4m3, inline, narrow, widen

_MOST_SPLITS = 64


@dataclass(frozen=True)
class AttentionTile:
    keys: int
    stages: int
    programs_per_multiprocessor: int  # what splitting a few tokens' keys aims at


def tile_for(target: Target, fp8: bool, tokens: int) -> AttentionTile:
    return AttentionTile(256, 1, 4) if target.interpreted else AttentionTile(32, 3, 2)


def sparse_attention(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, slots: Tensor, scale: float
) -> Tensor:
    (tokens, heads, _), topk = q_latent.shape, slots.shape[1]
    out = q_latent.new_empty(tokens, heads, LATENT)
    target, q_latent, q_rope = target_of(cache.device), rows_of(q_latent), rows_of(q_rope)
    tile = tile_for(target, cache.dtype == torch.uint8, tokens)
    some_heads = 8 if heads <= 8 else 16
    programs = tokens * triton.cdiv(heads, some_heads)
    keys = min(tile.keys, max(16, triton.next_power_of_2(topk)))
    wanted = tile.programs_per_multiprocessor * target.multiprocessors // max(programs, 1)
    share = keys * triton.cdiv(topk, keys * max(1, min(wanted, _MOST_SPLITS)))
    splits = triton.cdiv(topk, share)
    parts = sums = None
    if splits > 1:
        parts = out.new_empty(tokens, heads, splits, LATENT, dtype=torch.float32)
        sums = out.new_empty(tokens, heads, splits, dtype=torch.float32)
    launch(
        sparse_attention_kernel,
        (programs * splits,),
        *(q_latent, q_rope, cache, slots.contiguous(), out if parts is None else parts, sums),
        *(*q_latent.stride()[:2], *q_rope.stride()[:2], cache.stride(0)),
        *(scale * math.log2(math.e), splits, share),
        HEADS=heads,
        TOPK=topk,
        SOME_HEADS=some_heads,
        KEYS=keys,
        NATIVE_FP8=target.has_fp8,
        num_warps=4,
        num_stages=tile.stages,
    )
    if splits > 1:
        width = LATENT if target.interpreted else 128
        grid = tokens * heads, LATENT // width
        most = 16 if splits <= 16 else _MOST_SPLITS
        launch(merge_splits_kernel, grid, parts, sums, out, splits, MOST=most, WIDTH=width)
    return out


@triton.jit(do_not_specialize=["splits"])
def sparse_attention_kernel(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    latent_token_stride: tl.int64,
    latent_head_stride: tl.int64,
    rope_token_stride: tl.int64,
    rope_head_stride: tl.int64,
    cache_stride: tl.tensor,
    scale: tl.tensor,
    splits: tl.tensor,
    share: tl.tensor,
    HEADS: tl.constexpr,
    TOPK: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """Tensors are [quarter, keys or columns, heads]. Exponents are base 2."""
    fp8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    groups: tl.constexpr = (HEADS + SOME_HEADS - 1) // SOME_HEADS
    group, rest = tl.program_id(0) % groups, tl.program_id(0) // groups
    token, split = (rest // splits).to(tl.int64), rest % splits
    head = group * SOME_HEADS + tl.arange(0, SOME_HEADS)[None, None, :]
    quarter = tl.arange(0, 4)[:, None, None]
    wide, short = tl.arange(0, 128), tl.arange(0, 16)
    q_latent += token * latent_token_stride + head * latent_head_stride
    q_rope += token * rope_token_stride + head * rope_head_stride
    query = tl.load(q_latent + quarter * 128 + wide[None, :, None], head < HEADS, 0.0)
    query_rope = tl.load(q_rope + quarter * 16 + short[None, :, None], head < HEADS, 0.0)
    if fp8:
        query, query_rope, query_unit = _fit_to_fp8_cache(query, query_rope)

    slots += token * TOPK
    start, end = split * share, tl.minimum(split * share + share, TOPK)
    if log_sums is None:
        end = _used_length(slots, TOPK)
    peak = tl.full([4, 1, SOME_HEADS], -1e30, tl.float32)
    unit = tl.full([4, 1, 1], 1e-30, tl.float32)
    mass = tl.full([4, KEYS, SOME_HEADS], 0, tl.float32)
    total = tl.full([4, 128, SOME_HEADS], 0, tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)[None, :, None]
        slot = tl.load(slots + key, key < TOPK, -1)
        present = slot >= 0
        row = cache + slot.to(tl.int64) * cache_stride
        latent = tl.load(row + (quarter * 128 + wide[None, None, :]), present, 0.0)
        scores = tl.full([4, KEYS, SOME_HEADS], 0, tl.float32)
        if fp8:
            latent = from_e4m3(latent, NATIVE_FP8).to(query.dtype)
            scales = tl.load((row + 512).to(tl.pointer_type(tl.float32)) + quarter, present, 0.0)
            scores = dot(latent, query, scores) * (scales * query_unit)
            rope_at = (row + 528).to(tl.pointer_type(tl.bfloat16))
        else:
            scores = dot(latent, query, scores)
            rope_at = row + 512
        rope = tl.load(rope_at + (quarter * 16 + short[None, None, :]), present, 0.0)
        scores = tl.sum(dot(rope, query_rope, scores), 0, keep_dims=True) * scale
        scores = tl.where(present, scores, float("-inf")).broadcast_to(4, KEYS, SOME_HEADS)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp2(scores - higher), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + weights
        if fp8:  # scales go into the weights, relative to the largest so that fp16 holds them
            larger = tl.maximum(unit, tl.max(scales, 1, keep_dims=True))
            weights, fade, unit = weights * (scales / larger), fade * (unit / larger), larger
        total = dot(latent.permute(0, 2, 1), narrow(weights, latent.dtype), total * fade)

    mass = tl.maximum(tl.sum(mass, 1, keep_dims=True), 1e-30)
    total *= (unit if fp8 else 1.0) / mass
    place = (token * HEADS + head) * splits + split
    columns = quarter * 128 + wide[None, :, None]
    tl.store(out + place * 512 + columns, narrow(total, out.dtype.element_ty), head < HEADS)
    if log_sums is not None:
        tl.store(
            log_sums + place + 0 * quarter, peak + tl.log2(mass), (head < HEADS) & (quarter == 0)
        )


@inline
def _fit_to_fp8_cache(query: tl.tensor, query_rope: tl.tensor) -> tl.tuple:
    """e4m3 converts fastest to fp16, which a bf16 query could overflow unless it is scaled."""
    if query.dtype == tl.float32:
        return query, query_rope, 1.0
    else:
        size = tl.maximum(tl.max(tl.abs(widen(query)), 1, keep_dims=True), 1e-30)
        unit = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        return (widen(query) / unit).to(tl.float16), narrow(widen(query_rope), tl.bfloat16), unit


@inline
def _used_length(slots: tl.tensor, TOPK: tl.constexpr) -> tl.tensor:
    """Early in a prompt most of a row is padding."""
    length = tl.full([256], 0, tl.int32)
    for first in tl.static_range(0, TOPK, 256):
        key = first + tl.arange(0, 256)
        length = tl.where(tl.load(slots + key, key < TOPK, -1) >= 0, key + 1, length)
    return tl.max(length)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split, column = tl.arange(0, MOST), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    part = head * splits + split
    values = tl.load(parts + part[:, None] * 512 + column[None, :], split[:, None] < splits, 0.0)
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * 512 + column, narrow(merged, out.dtype.element_ty))
