"""Writes to the two caches, each fused with the arithmetic before it.

`planning.geometry` has the layouts. Slot 0 is never written, since all padding would race for it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.checkpoint.dimensions import INDEX_NORM_EPS
from glm_server.kernels.triton.norms import rms_norm
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, rows_of, target_of
from glm_server.kernels.triton.runtime.primitives import inline, narrow, power_of_2, to_fp8, widen


def split_latents(
    latents: Tensor,
    norms: tuple[Tensor, Tensor],
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    target, latents = target_of(cache.device), rows_of(latents)
    queries = latents.new_empty(len(latents), len(norms[0]))
    some = 128 if target.interpreted else 1
    launch(
        split_latents_kernel,
        (triton.cdiv(len(slots), some), 2),
        *(latents, *norms, eps, cos_sin, positions.contiguous(), queries),
        *(cache, slots.contiguous(), len(slots), cache.stride(0), latents.stride(0)),
        WIDTH=queries.shape[1],
        TOKENS=some,
        NATIVE_FP8=target.has_fp8,
    )
    return queries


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
    """Rope on the first 32 pairs of each row. `angles` points at each row's cosines."""
    rows: tl.constexpr = values.shape[0]
    pairs: tl.constexpr = values.shape[1] // 2
    pair = tl.arange(0, pairs)[None, :]
    cos = tl.load(angles[:, None] + pair, pair < 32, 1.0)
    sin = tl.load(angles[:, None] + 32 + pair, pair < 32, 0.0)
    even, odd = tl.split(values.reshape(rows, pairs, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(rows, 2 * pairs)


@inline
def _write_rows(
    row: tl.tensor,
    values: tl.tensor,
    turned: tl.tensor,
    present: tl.tensor,
    NATIVE_FP8: tl.constexpr,
) -> None:
    tokens: tl.constexpr = values.shape[0]
    wide, short = tl.arange(0, 512)[None, :], tl.arange(0, 64)[None, :]
    if row.dtype.element_ty == tl.uint8:
        codes, scales = to_fp8(values.reshape(4 * tokens, 128), NATIVE_FP8)
        tl.store(row + wide, codes.reshape(tokens, 512), present)
        scales_at = (row + 512).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4)[None, :]
        tl.store(scales_at, scales.reshape(tokens, 4), present)
        rope_at = (row + 528).to(tl.pointer_type(tl.bfloat16)) + short
        tl.store(rope_at, narrow(turned, tl.bfloat16), present)
    else:
        tl.store(row + wide, narrow(values, row.dtype.element_ty), present)
        tl.store(row + 512 + short, narrow(turned, row.dtype.element_ty), present)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots", "positions"])
def split_latents_kernel(
    latents: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    cache_stride: tl.tensor,
    latents_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for the queries of a few tokens, and one for their keys."""
    each = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    token = each[:, None]
    present, start = token < tokens, latents + token * latents_stride
    if tl.program_id(1) == 0:
        column = tl.arange(0, power_of_2(WIDTH))[None, :]
        weight, inside = tl.load(query_norm + column, column < WIDTH), present & (column < WIDTH)
        await_inputs(OVERLAP)
        query = rms_norm(widen(tl.load(start + column, inside, 0.0)), weight, eps, WIDTH)
        tl.store(queries + token * WIDTH + column, narrow(query, queries.dtype.element_ty), inside)
    else:
        wide, short = tl.arange(0, 512)[None, :], tl.arange(0, 64)[None, :]
        key_weight = tl.load(key_norm + wide)
        await_inputs(OVERLAP)
        angles = cos_sin + tl.load(positions + each, each < tokens, 0).to(tl.int64) * 64
        slot = tl.load(slots + token, present, 0).to(tl.int64)
        key = widen(tl.load(start + WIDTH + wide, present, 0.0))
        turned = rotate(widen(tl.load(start + WIDTH + 512 + short, present, 0.0)), angles)
        key = rms_norm(key, key_weight, eps, 512)
        _write_rows(cache + slot * cache_stride, key, turned, slot > 0, NATIVE_FP8)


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
    slot = tl.load(slots + token, present, 0).to(tl.int64)
    wide, short = tl.arange(0, 512)[None, :], tl.arange(0, 64)[None, :]
    values = widen(tl.load(latent + token * latent_stride + wide, present, 0.0))
    turned = widen(tl.load(rope + token * rope_stride + short, present, 0.0))
    _write_rows(cache + slot * cache_stride, values, turned, slot > 0, NATIVE_FP8)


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
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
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
        tl.store((page + 64 * 128).to(tl.pointer_type(tl.float32)) + slot % 64, scales, slot > 0)
    tl.store((page + slot % 64 * 128)[:, None] + column, values, slot[:, None] > 0)
