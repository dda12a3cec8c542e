"""Writes to the two caches, each fused with the arithmetic before it. `caches` has the layouts."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.caches import INDEX_NORM_EPS
from glm_server.kernels.triton_ops.launch import launch, rows_of, target_of
from glm_server.kernels.triton_ops.primitives import inline, narrow, to_fp8, widen


def store_latent(cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
    target, latent, rope = target_of(cache.device), rows_of(latent), rows_of(rope)
    some = 128 if target.interpreted else 2
    launch(
        store_latent_kernel,
        (triton.cdiv(len(slots), some),),
        *(cache, slots.contiguous(), latent, rope, len(slots)),
        *(cache.stride(0), latent.stride(0), rope.stride(0)),
        TOKENS=some,
        NATIVE_FP8=target.has_fp8,
    )


def store_index_keys(
    cache: Tensor,
    slots: Tensor,
    keys: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    target, keys = target_of(cache.device), rows_of(keys)
    some = 128 if target.interpreted else 4
    launch(
        store_index_keys_kernel,
        (triton.cdiv(len(slots), some),),
        *(cache, slots.contiguous(), keys, norm_weight, norm_bias, cos_sin),
        *(positions.contiguous(), len(slots), cache.stride(0), keys.stride(0)),
        EPS=INDEX_NORM_EPS,
        TOKENS=some,
        NATIVE_FP8=target.has_fp8,
    )


@inline
def rotate(values: tl.tensor, angles: tl.tensor) -> tl.tensor:
    """Rope on the first 32 pairs of [rows, 128]. `angles` points at each row's cosines."""
    rows: tl.constexpr = values.shape[0]
    pair = tl.arange(0, 64)[None, :]
    cos = tl.load(angles[:, None] + pair, pair < 32, 1.0)
    sin = tl.load(angles[:, None] + 32 + pair, pair < 32, 0.0)
    even, odd = tl.split(values.reshape(rows, 64, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(rows, 128)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def store_latent_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    latent: tl.tensor,
    rope: tl.tensor,
    tokens: tl.tensor,
    cache_stride: tl.tensor,
    latent_stride: tl.tensor,
    rope_stride: tl.tensor,
    TOKENS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    present = token < tokens
    row = cache + tl.load(slots + token, present, 0).to(tl.int64) * cache_stride
    wide, short = tl.arange(0, 512)[None, :], tl.arange(0, 64)[None, :]
    values = widen(tl.load(latent + token * latent_stride + wide, present, 0.0))
    turned = widen(tl.load(rope + token * rope_stride + short, present, 0.0))
    if cache.dtype.element_ty == tl.uint8:
        codes, scales = to_fp8(values.reshape(4 * TOKENS, 128), NATIVE_FP8)
        tl.store(row + wide, codes.reshape(TOKENS, 512), present)
        scales_at = (row + 512).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4)[None, :]
        tl.store(scales_at, scales.reshape(TOKENS, 4), present)
        rope_at = (row + 528).to(tl.pointer_type(tl.bfloat16)) + short
        tl.store(rope_at, narrow(turned, tl.bfloat16), present)
    else:
        tl.store(row + wide, narrow(values, cache.dtype.element_ty), present)
        tl.store(row + 512 + short, narrow(turned, cache.dtype.element_ty), present)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots", "positions"])
def store_index_keys_kernel(
    cache: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    page_stride: tl.tensor,
    key_stride: tl.tensor,
    EPS: tl.constexpr,
    TOKENS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    present, column = token < tokens, tl.arange(0, 128)[None, :]
    values = widen(tl.load(keys + token[:, None] * key_stride + column, present[:, None], 0.0))
    values -= tl.sum(values, 1)[:, None] / 128
    values *= tl.rsqrt(tl.sum(values * values, 1) / 128 + EPS)[:, None]
    values = values * tl.load(norm_weight + column) + tl.load(norm_bias + column)
    values = rotate(values, cos_sin + tl.load(positions + token, present, 0).to(tl.int64) * 64)
    slot = tl.load(slots + token, present, 0).to(tl.int64)
    page = cache + slot // 64 * page_stride
    if cache.dtype.element_ty == tl.uint8:
        values, scales = to_fp8(values, NATIVE_FP8)
        tl.store((page + 64 * 128).to(tl.pointer_type(tl.float32)) + slot % 64, scales, present)
    tl.store((page + slot % 64 * 128)[:, None] + column, values, present[:, None])
