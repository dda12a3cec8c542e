"""Writes to the attention cache, fused with the norms and the rope before them.

`planning.geometry` has the layout. Slot 0 is never written, since all padding would race for it.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.norms import rms_norm
from glm_server.kernels.triton.rope import rotate
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import contiguous_rows, launch, target_of
from glm_server.kernels.triton.runtime.primitives import power_of_2, to_fp8


def split_latents(
    latents: Tensor,
    norms: tuple[Tensor, Tensor],
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    target, latents = target_of(cache.device), contiguous_rows(latents)
    queries = latents.new_empty(len(latents), len(norms[0]))
    launch(
        split_latents_kernel,
        (len(slots), 2),
        *(latents, *norms, eps, cos_sin, positions.contiguous(), queries),
        *(cache, slots.contiguous(), cache.stride(0), latents.stride(0)),
        WIDTH=queries.shape[1],
        NATIVE_FP8=target.has_fp8,
    )
    return queries


@triton.jit
def _write_rows(
    row: tl.tensor,
    values: tl.tensor,
    rotated: tl.tensor,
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
        tl.store(rope_at, rotated.to(tl.bfloat16), present)
    else:
        tl.store(row + wide, values.to(row.dtype.element_ty), present)
        tl.store(row + 512 + short, rotated.to(row.dtype.element_ty), present)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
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
    cache_stride: tl.tensor,
    latents_stride: tl.tensor,
    WIDTH: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for a token's query, and one for its key."""
    token = tl.program_id(0).to(tl.int64)
    start = latents + token * latents_stride
    if tl.program_id(1) == 0:
        column = tl.arange(0, power_of_2(WIDTH))[None, :]
        weight, inside = tl.load(query_norm + column, column < WIDTH), column < WIDTH
        await_inputs(OVERLAP)
        query = rms_norm(tl.load(start + column, inside, 0.0).to(tl.float32), weight, eps, WIDTH)
        tl.store(queries + token * WIDTH + column, query.to(queries.dtype.element_ty), inside)
    else:
        wide, short = tl.arange(0, 512)[None, :], tl.arange(0, 64)[None, :]
        key_weight = tl.load(key_norm + wide)
        await_inputs(OVERLAP)
        angles = cos_sin + tl.load(positions + token + tl.arange(0, 1)).to(tl.int64) * 64
        slot = tl.load(slots + token).to(tl.int64)
        key = tl.load(start + WIDTH + wide).to(tl.float32)
        rotated = rotate(tl.load(start + WIDTH + 512 + short).to(tl.float32), angles)
        key = rms_norm(key, key_weight, eps, 512)
        _write_rows(cache + slot * cache_stride, key, rotated, slot > 0, NATIVE_FP8)
