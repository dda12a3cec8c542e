"""Sparse latent attention.

Keys are the M side of each dot and heads the N side, so eight heads need no padding. Each of four
warps owns a quarter of the latent, which is also what one fp8 scale covers.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.primitives import (
    from_packed_e4m3,
    look_up,
    power_of_2,
)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["positions"])
def sparse_attention_kernel(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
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
    keys_per_split: tl.tensor,
    HEADS: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Tensors are [quarter, keys or columns, heads]. Exponents are base 2."""
    await_inputs(OVERLAP)
    fp8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    groups: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    first_head, rest = tl.program_id(0) % groups * BLOCK_HEADS, tl.program_id(0) // groups
    token, split = (rest // splits).to(tl.int64), rest % splits
    slots += token * TOPK
    start = split * keys_per_split
    end, fallback = _scan_slots(slots, start, tl.minimum(start + keys_per_split, TOPK), TOPK)

    q_latent += token * latent_token_stride + first_head * latent_head_stride
    q_rope += token * rope_token_stride + first_head * rope_head_stride
    heads = HEADS - first_head
    angles = None if cos_sin is None else cos_sin + tl.load(positions + token).to(tl.int64) * 64
    query_rope = _query(q_rope, rope_head_stride, heads, angles, BLOCK_HEADS, 16, 2)
    query = _query(q_latent, latent_head_stride, heads, None, BLOCK_HEADS, 128, 4 if fp8 else 2)
    if fp8:
        query, odd_query = tl.split(query.reshape(4, 64, 2, BLOCK_HEADS).permute(0, 1, 3, 2))
        query, odd_query, query_scale = _to_fp16(query, odd_query)

    quarter, column = tl.arange(0, 4)[:, None, None], tl.arange(0, query.shape[1])[None, :, None]
    running_max = tl.full([4, 1, BLOCK_HEADS], -1e30, tl.float32)
    running_sum = tl.full([4, KEYS, BLOCK_HEADS], 0, tl.float32)
    total = tl.full(query.shape, 0, tl.float32)
    odd_total = total
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        row, present = _rows(cache, cache_stride, slots, key[None, :, None], fallback, TOPK)
        # With the shape [quarter, columns, keys], Triton copies the tile once for both dots.
        latent, _ = _rows(cache, cache_stride, slots, key[None, None, :], fallback, TOPK)
        scores = tl.full([4, KEYS, BLOCK_HEADS], 0, tl.float32)
        if fp8:  # two bytes at a time, since shared memory transposes only 16-bit values
            both = tl.load(latent.to(tl.pointer_type(tl.int16)) + (quarter * 64 + column))
            scales = tl.load((row + 512).to(tl.pointer_type(tl.float32)) + quarter)
            keys = both.permute(0, 2, 1)
            scores = tl.dot(from_packed_e4m3(keys, False, NATIVE_FP8), query, scores)
            scores = tl.dot(from_packed_e4m3(keys, True, NATIVE_FP8), odd_query, scores) * (
                scales * query_scale
            )
            rope_at = (row + 528).to(tl.pointer_type(tl.bfloat16))
        else:
            values = tl.load(latent + (quarter * 128 + column))
            scores = tl.dot(values.permute(0, 2, 1), query, scores)
            rope_at = row + 512
        rope = tl.load(rope_at + (quarter * 16 + tl.arange(0, 16)[None, None, :]))
        scores = tl.sum(tl.dot(rope, query_rope, scores), 0, keep_dims=True) * scale
        scores = tl.where(present, scores, float("-inf")).broadcast_to(4, KEYS, BLOCK_HEADS)
        # Weights are multiplied by the rows' scales in fp16, so the maximum must include those.
        sizes = scores + _exponent(scales) if fp8 else scores
        new_max = tl.maximum(running_max, tl.max(sizes, 1, keep_dims=True))
        weights, rescale = tl.exp2(scores - new_max), tl.exp2(running_max - new_max)
        running_max, running_sum = new_max, running_sum * rescale + weights
        weights = (weights * scales if fp8 else weights).to(query.dtype)
        if fp8:
            values = from_packed_e4m3(both, False, NATIVE_FP8)
            odd_total = tl.dot(
                from_packed_e4m3(both, True, NATIVE_FP8), weights, odd_total * rescale
            )
        total = tl.dot(values, weights, total * rescale)

    if fp8:
        total = tl.join(total, odd_total).permute(0, 1, 3, 2).reshape(4, 128, BLOCK_HEADS)
    running_sum = tl.maximum(tl.sum(running_sum, 1, keep_dims=True), 1e-30)
    head = first_head + tl.arange(0, BLOCK_HEADS)[None, None, :]
    place = (token * HEADS + head) * splits + split
    out += place * 512 + (quarter * 128 + tl.arange(0, 128)[None, :, None])
    tl.store(out, (total * (1 / running_sum)).to(out.dtype.element_ty), head < HEADS)
    if log_sums is not None:
        wanted = (head < HEADS) & (quarter == 0)
        tl.store(log_sums + place + 0 * quarter, running_max + tl.log2(running_sum), wanted)


@triton.jit
def _scan_slots(slots: tl.tensor, start: tl.tensor, end: tl.tensor, TOPK: tl.constexpr) -> tl.tuple:
    """Returns where the trailing -1s start, and a selected slot to read for any earlier -1.

    A fixed slot would not do: it may hold NaN, and NaN times a weight of 0 is still NaN.
    """
    width: tl.constexpr = power_of_2(TOPK)
    key = start + tl.arange(0, width)
    slot = tl.load(slots + key, key < end, -1)
    found = tl.max(tl.join(tl.where(slot >= 0, key + 1, 0), slot), 0)
    return tl.split(found)


@triton.jit
def _rows(
    cache: tl.tensor,
    cache_stride: tl.tensor,
    slots: tl.tensor,
    key: tl.tensor,
    fallback: tl.tensor,
    TOPK: tl.constexpr,
) -> tl.tuple:
    slot = look_up(slots, tl.minimum(key, TOPK - 1), 1).to(tl.int32, bitcast=True)
    rows = cache + tl.where(slot >= 0, slot, fallback).to(tl.int64) * cache_stride
    return rows, (slot >= 0) & (key < TOPK)


@triton.jit
def _query(
    start: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    angles: tl.tensor,
    BLOCK_HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[4, COLUMNS, BLOCK_HEADS]. Each thread loads its own part of the mma operand."""
    runs: tl.constexpr = COLUMNS // (4 * RUN)
    piece = tl.arange(0, BLOCK_HEADS // 8 * runs * 128)[:, None]
    head = piece // (128 * runs) * 8 + piece // 4 % 8
    column = piece // 32 % 4 * COLUMNS + (piece // 128 % runs * 4 + piece % 4) * RUN
    column += tl.arange(0, RUN)[None, :]
    query = tl.load(start + head * head_stride + column, head < heads, 0.0)
    if angles is not None:  # a run is then one of rope's pairs
        cos, sin = tl.load(angles + column // 2), tl.load(angles + 32 + column // 2)
        even, odd = tl.split(query.to(tl.float32))
        query = (query.to(tl.float32) * cos + tl.join(-odd, even) * sin).to(query.dtype)
    query = query.reshape(BLOCK_HEADS // 8, runs, 4, 8, 4, RUN).permute(2, 1, 4, 5, 0, 3)
    return query.reshape(4, COLUMNS, BLOCK_HEADS)


@triton.jit
def _exponent(scales: tl.tensor) -> tl.tensor:
    return tl.maximum((scales.to(tl.int32, bitcast=True) >> 23) - 127, -60).to(tl.float32)


@triton.jit
def _to_fp16(even: tl.tensor, odd: tl.tensor) -> tl.tuple:
    """e4m3 converts fastest to fp16, which a bf16 query could overflow unless it is scaled."""
    even, odd = even.to(tl.float32), odd.to(tl.float32)
    size = tl.maximum(tl.max(tl.maximum(tl.abs(even), tl.abs(odd))) / 1024, 1e-30)
    query_scale = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (
        (even * (1 / query_scale)).to(tl.float16),
        (odd * (1 / query_scale)).to(tl.float16),
        query_scale,
    )


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    splits: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    head = tl.program_id(0).to(tl.int64)
    split, column = tl.arange(0, MOST), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    part = head * splits + split
    values = tl.load(parts + part[:, None] * 512 + column[None, :], split[:, None] < splits, 0.0)
    log_sum = tl.load(log_sums + part, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * 512 + column, merged.to(out.dtype.element_ty))
    if totals is not None:
        tl.store(totals + head, tl.max(log_sum) + tl.log2(tl.sum(weights)), tl.program_id(1) == 0)
