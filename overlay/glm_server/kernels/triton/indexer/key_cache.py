"""Writes the indexer's keys: LayerNorm, rope and rounding to fp8, in one kernel.

`planning.geometry` has the layout. Slot 0 is never written, since all padding would race for it.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.checkpoint.dimensions import INDEX_NORM_EPS
from glm_server.kernels.triton.rope import rotate
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import contiguous_rows, launch, target_of
from glm_server.kernels.triton.runtime.primitives import to_fp8

_TOKENS = 4  # for each program


def require_fp8(cache: Tensor) -> None:
    if cache.dtype != torch.uint8:
        raise ValueError(f"the Triton kernels keep index keys in fp8, not {cache.dtype}")


def store_index_keys(
    cache: Tensor,
    slots: Tensor,
    keys: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    target, keys = target_of(cache.device), contiguous_rows(keys)
    require_fp8(cache)
    launch(
        store_index_keys_kernel,
        (triton.cdiv(len(slots), _TOKENS),),
        *(cache, slots.contiguous(), keys, norm_weight, norm_bias, cos_sin),
        *(positions.contiguous(), len(slots), cache.stride(0), keys.stride(0)),
        EPS=INDEX_NORM_EPS,
        TOKENS=_TOKENS,
        NATIVE_FP8=target.has_fp8,
    )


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
    values = tl.load(keys + token[:, None] * key_stride + column, present[:, None], 0.0).to(
        tl.float32
    )
    values -= tl.sum(values, 1)[:, None] / 128
    values *= tl.rsqrt(tl.sum(values * values, 1) / 128 + EPS)[:, None]
    values = values * tl.load(norm_weight + column) + tl.load(norm_bias + column)
    values = rotate(values, cos_sin + tl.load(positions + token, present, 0).to(tl.int64) * 64)
    slot = tl.load(slots + token, present, 0).to(tl.int64)
    page = cache + slot // 64 * page_stride
    codes, scales = to_fp8(values, NATIVE_FP8)
    tl.store((page + 64 * 128).to(tl.pointer_type(tl.float32)) + slot % 64, scales, slot > 0)
    tl.store((page + slot % 64 * 128)[:, None] + column, codes, slot[:, None] > 0)
