"""RMS norms, with the residual sum before them and a small fp32 matmul after."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, target_of
from glm_server.kernels.triton.runtime.primitives import dot, inline, narrow, power_of_2, widen

_MOST_FUSED_TOKENS = 8
_INTERPRETED_VALUES = 1 << 18


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, probe: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    (tokens, width), interpreted = x.shape, target_of(x.device).interpreted
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    normed, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    arguments = x, residual, weight, normed, total, tokens, eps
    span = triton.next_power_of_2(width)
    warps, probed = min(max(span // 512, 1), 16), None
    if probe is not None and 0 < tokens <= _MOST_FUSED_TOKENS:
        probed = probe.new_empty(tokens, len(probe))
        some = 32 if interpreted else 2
        launch(
            norm_and_probe_kernel,
            (triton.cdiv(len(probe), some),),
            *(*arguments, probe, probed),
            WIDTH=width,
            ROWS=len(probe),
            SOME_ROWS=some,
            num_warps=warps,
        )
    else:
        some = _INTERPRETED_VALUES // span if interpreted else 1
        grid = (triton.cdiv(tokens, some),)
        launch(add_norm_kernel, grid, *arguments, WIDTH=width, TOKENS=some, num_warps=warps)
        if probe is not None:
            probed = _probe(normed, probe)
    return normed, x if total is None else total, probed


def _probe(x: Tensor, probe: Tensor) -> Tensor:
    """So few rows would leave most of the card idle, so short batches also split the columns."""
    (tokens, width), rows = x.shape, len(probe)
    if target_of(x.device).interpreted:
        some_tokens, some_rows, share = 256, 32, 128
    elif tokens <= 512:
        some_tokens, some_rows, share = 32, 32, 384
    else:
        some_tokens, some_rows, share = 128, 64 if rows > 32 else 32, width
    splits = triton.cdiv(width, share)
    parts = probe.new_empty(splits, tokens, rows)
    launch(
        probe_kernel,
        (triton.cdiv(tokens, some_tokens) * triton.cdiv(rows, some_rows), splits),
        *(x, probe, parts, tokens),
        WIDTH=width,
        ROWS=rows,
        TOKENS=some_tokens,
        SOME_ROWS=some_rows,
        SHARE=share,
        num_stages=3,
    )
    return parts.sum(0) if splits > 1 else parts[0]


@inline
def rms_norm(
    values: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """fp32 [tokens, at least WIDTH], with zeros past WIDTH."""
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * weight


@inline
def _add_norm(
    pointers: tl.tuple,
    residual: tl.tensor,
    total: tl.tensor,
    place: tl.tensor,
    masks: tl.tuple,
    scales: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    x, normed = pointers
    inside, stored = masks
    values = tl.load(x + place, inside, 0.0)
    if residual is not None:
        values = narrow(widen(values) + widen(tl.load(residual + place, inside, 0.0)), values.dtype)
        tl.store(total + place, values, stored)
    result = narrow(rms_norm(widen(values), scales, eps, WIDTH), values.dtype)
    tl.store(normed + place, result, stored)
    return widen(result)


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, power_of_2(WIDTH))[None, :]
    scales = tl.load(weight + column, column < WIDTH, 0.0)
    await_inputs(OVERLAP)
    inside, place = (token < tokens) & (column < WIDTH), token * WIDTH + column
    _add_norm((x, normed), residual, total, place, (inside, inside), scales, eps, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def norm_and_probe_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    probe: tl.tensor,
    probed: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SOME_ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Every program holds a few rows of the probe, and works out every token's norm for itself."""
    row = tl.program_id(0) * SOME_ROWS + tl.arange(0, SOME_ROWS)
    column = tl.arange(0, power_of_2(WIDTH))[None, :]
    inside = column < WIDTH
    scales = tl.load(weight + column, inside, 0.0)
    rows = tl.load(probe + row[:, None] * WIDTH + column, inside & (row[:, None] < ROWS), 0.0)
    await_inputs(OVERLAP)
    for token in range(tokens):
        masks, place = (inside, inside & (tl.program_id(0) == 0)), token * WIDTH + column
        values = _add_norm((x, normed), residual, total, place, masks, scales, eps, WIDTH)
        tl.store(probed + token * ROWS + row, tl.sum(rows * values, 1), row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def probe_kernel(
    x: tl.tensor,
    probe: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SOME_ROWS: tl.constexpr,
    SHARE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Against bf16 inputs a weight counts as two bf16 terms, which keep 16 of its bits."""
    blocks: tl.constexpr = (ROWS + SOME_ROWS - 1) // SOME_ROWS
    token = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(0) % blocks * SOME_ROWS + tl.arange(0, SOME_ROWS)[None, :]
    await_inputs(OVERLAP)
    total = tl.full([TOKENS, SOME_ROWS], 0, tl.float32)
    for first in range(0, SHARE, 64):
        column = tl.program_id(1) * SHARE + first + tl.arange(0, 64)
        wanted = (token < tokens) & (column[None, :] < WIDTH)
        values = tl.load(x + token * WIDTH + column[None, :], wanted, 0.0)
        wanted = (row < ROWS) & (column[:, None] < WIDTH)
        weights = tl.load(probe + row * WIDTH + column[:, None], wanted, 0.0)
        if values.dtype == tl.bfloat16:
            high = narrow(weights, tl.bfloat16)
            total = dot(values, narrow(weights - widen(high), tl.bfloat16), total)
            total = dot(values, high, total)
        else:
            total = dot(widen(values), weights, total)
    place = (tl.program_id(1) * tokens + token) * ROWS + row
    tl.store(parts + place, total, (token < tokens) & (row < ROWS))
