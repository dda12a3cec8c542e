"""The latent cache, and attention over chosen rows of it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from glm_server.base.heartbeat import beat
from glm_server.checkpoint.dimensions import LATENT, ROPE
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.reference.fp8 import from_fp8, to_fp8
from glm_server.kernels.reference.rope import rotate
from glm_server.kernels.reference.weights import per_head
from glm_server.planning.geometry import FP8_GROUP, FP8_ROPE_START, PAGE, shard_page

_GATHERED_ROWS = 1 << 15


def split_latents(
    latents: Tensor,
    norms: tuple[Tensor, Tensor],
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    query, key, rope = latents.float().split([len(norms[0]), LATENT, ROPE], dim=1)
    key = torch.rms_norm(key, (LATENT,), norms[1], eps)
    rows = as_cache_rows(key, rotate(rope, cos_sin[positions]), cache.dtype)
    cache[slots[slots > 0]] = rows[slots > 0]
    return torch.rms_norm(query, norms[0].shape, norms[0], eps).to(latents.dtype)


def as_cache_rows(latent: Tensor, rope: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.uint8:
        return torch.cat([latent, rope], dim=1).to(dtype)
    codes, scales = to_fp8(latent.unflatten(1, (LATENT // FP8_GROUP, FP8_GROUP)))
    fields = codes.flatten(1), scales.flatten(1), rope.to(torch.bfloat16)
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=1)


def read_latent(cache: Tensor, slots: Tensor) -> Tensor:
    """fp32 [..., 576]."""
    rows = cache[slots]
    if cache.dtype != torch.uint8:
        return rows.float()
    codes = rows[..., :LATENT].unflatten(-1, (-1, FP8_GROUP))
    scales = rows[..., LATENT:FP8_ROPE_START].view(torch.float32)
    rope = rows[..., FP8_ROPE_START:].view(torch.bfloat16)
    return torch.cat([from_fp8(codes, scales[..., None]).flatten(-2), rope.float()], dim=-1)


def sparse_attention(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, slots: Tensor, scale: float
) -> Tensor:
    return _weighed_attention(q_latent, q_rope, cache, slots, scale)[0]


def _weighed_attention(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, slots: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    output = q_latent.new_empty(q_latent.shape)
    log_sums = q_latent.new_empty(q_latent.shape[:2], dtype=torch.float32)
    step = max(1, _GATHERED_ROWS // slots.shape[1])
    for start in range(0, len(slots), step):
        beat()
        tokens = slice(start, start + step)
        absent = slots[tokens] < 0
        rows = read_latent(cache, slots[tokens].clamp(min=0)).masked_fill_(absent[..., None], 0)
        queries = torch.cat([q_latent[tokens], q_rope[tokens]], dim=-1).float()
        scores = (queries @ rows.mT * scale).masked_fill_(absent[:, None], -torch.inf)
        weights = scores.softmax(-1).masked_fill_(absent[:, None], 0)
        output[tokens] = weights @ rows[..., :LATENT]
        log_sums[tokens] = (scores.logsumexp(-1) / math.log(2)).clamp(min=-1e30)
    return output, log_sums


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
    whole, _ = attend_partial(q_latent, q_rope, cos_sin, positions, cache, slots, scale)
    return per_head(whole, values)


def attend_partial(
    q_latent: Tensor,
    q_rope: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slots: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    q_rope = rotate(q_rope.float(), cos_sin[positions, None]).to(q_rope.dtype)
    return _weighed_attention(q_latent, q_rope, cache, slots, scale)


def merge_heads(parts: Tensor, log_sums: Tensor, values: PackedMatrix) -> Tensor:
    weights = (log_sums * math.log(2)).softmax(2)
    return per_head((parts * weights[..., None]).sum(2).to(parts.dtype), values)


def shard_rows_of(slots: Tensor, shard: int, shards: int) -> Tensor:
    is_own = (slots >= 0) & (slots % PAGE % shards == shard)
    rows = (slots // PAGE * shard_page(shards) + slots % PAGE // shards).where(is_own, -1)
    return rows.gather(1, (~is_own).argsort(dim=1, stable=True))
