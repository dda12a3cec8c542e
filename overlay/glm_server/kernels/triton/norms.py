"""RMS norms, with the residual sum before them and a small fp32 matmul after."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, require_bf16
from glm_server.kernels.triton.runtime.primitives import power_of_2

_MOST_FUSED_TOKENS = 8
_FUSED_ROWS = 2  # of the projection, for each program


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, projection: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    require_bf16(x)
    tokens, width = x.shape
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    normed, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    arguments = x, residual, weight, normed, total, eps
    span = triton.next_power_of_2(width)
    warps, projected = min(max(span // 512, 1), 16), None
    if projection is not None and 0 < tokens <= _MOST_FUSED_TOKENS:
        projected = projection.new_empty(tokens, len(projection))
        launch(
            norm_and_project_kernel,
            (triton.cdiv(len(projection), _FUSED_ROWS),),
            *(*arguments, projection, projected, tokens),
            WIDTH=width,
            ROWS=len(projection),
            BLOCK_ROWS=_FUSED_ROWS,
            num_warps=warps,
        )
    else:
        launch(add_norm_kernel, (tokens,), *arguments, WIDTH=width, num_warps=warps)
        if projection is not None:
            projected = _project(normed, projection)
    return normed, x if total is None else total, projected


def _project(x: Tensor, projection: Tensor) -> Tensor:
    """The matrix has too few rows to fill the card, so small batches also split its columns."""
    (tokens, width), rows = x.shape, len(projection)
    if tokens <= 512:
        block_tokens, block_rows, columns_per_split = 32, 32, 384
    else:
        block_tokens, block_rows, columns_per_split = 128, 64 if rows > 32 else 32, width
    splits = triton.cdiv(width, columns_per_split)
    parts = projection.new_empty(splits, tokens, rows)
    launch(
        project_kernel,
        (triton.cdiv(tokens, block_tokens) * triton.cdiv(rows, block_rows), splits),
        *(x, projection, parts, tokens),
        WIDTH=width,
        ROWS=rows,
        TOKENS=block_tokens,
        BLOCK_ROWS=block_rows,
        COLUMNS_PER_SPLIT=columns_per_split,
        num_stages=3,
    )
    return parts.sum(0) if splits > 1 else parts[0]


@triton.jit
def rms_norm(
    values: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """fp32 [tokens, at least WIDTH], with zeros past WIDTH."""
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * weight


@triton.jit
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
        values = (values.to(tl.float32) + tl.load(residual + place, inside, 0.0).to(tl.float32)).to(
            values.dtype
        )
        tl.store(total + place, values, stored)
    result = rms_norm(values.to(tl.float32), scales, eps, WIDTH).to(values.dtype)
    tl.store(normed + place, result, stored)
    return result.to(tl.float32)


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, power_of_2(WIDTH))[None, :]
    scales = tl.load(weight + column, column < WIDTH, 0.0)
    await_inputs(OVERLAP)
    inside, place = column < WIDTH, token * WIDTH + column
    _add_norm((x, normed), residual, total, place, (inside, inside), scales, eps, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def norm_and_project_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    projection: tl.tensor,
    projected: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes a few rows of the projection, and recomputes every token's norm."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, power_of_2(WIDTH))[None, :]
    inside = column < WIDTH
    scales = tl.load(weight + column, inside, 0.0)
    rows = tl.load(projection + row[:, None] * WIDTH + column, inside & (row[:, None] < ROWS), 0.0)
    await_inputs(OVERLAP)
    for token in range(tokens):
        masks, place = (inside, inside & (tl.program_id(0) == 0)), token * WIDTH + column
        values = _add_norm((x, normed), residual, total, place, masks, scales, eps, WIDTH)
        tl.store(projected + token * ROWS + row, tl.sum(rows * values, 1), row < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    x: tl.tensor,
    projection: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    COLUMNS_PER_SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """To use tensor cores, each fp32 weight is split into two bf16 terms, which keep 16 bits."""
    blocks: tl.constexpr = (ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    token = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(0) % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    await_inputs(OVERLAP)
    total = tl.full([TOKENS, BLOCK_ROWS], 0, tl.float32)
    for first in range(0, COLUMNS_PER_SPLIT, 64):
        column = tl.program_id(1) * COLUMNS_PER_SPLIT + first + tl.arange(0, 64)
        wanted = (token < tokens) & (column[None, :] < WIDTH)
        values = tl.load(x + token * WIDTH + column[None, :], wanted, 0.0)
        wanted = (row < ROWS) & (column[:, None] < WIDTH)
        weights = tl.load(projection + row * WIDTH + column[:, None], wanted, 0.0)
        high = weights.to(tl.bfloat16)
        total = tl.dot(values, (weights - high.to(tl.float32)).to(tl.bfloat16), total)
        total = tl.dot(values, high, total)
    place = (tl.program_id(1) * tokens + token) * ROWS + row
    tl.store(parts + place, total, (token < tokens) & (row < ROWS))
