"""The indexer's scores, a bounded number of rows at a time, and the slots of what it chose."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS
from glm_server.checkpoint.quant_types import round_up
from glm_server.kernels.triton.indexer.key_cache import require_fp8
from glm_server.kernels.triton.indexer.top_k import top_k
from glm_server.kernels.triton.rope import rotate
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import contiguous_rows, launch, target_of
from glm_server.kernels.triton.runtime.primitives import from_e4m3, to_fp8
from glm_server.planning.geometry import PAGE
from glm_server.planning.kernel_memory import INDEXER_SCRATCH_BYTES

# A larger batch is probably a prompt, where one program can reuse a page for several tokens.
_MOST_DECODED = 256
# Four for the score, and three for the candidates that the rounds of top-k keep.
_BYTES_PER_SCORE = 7


def select_keys(
    queries: Tensor,
    head_weights: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    cache: Tensor,
    slot_table: Tensor,
    requests: Tensor,
    max_length: int,
    topk: int,
) -> Tensor:
    if queries.shape[1:] != (INDEX_HEADS, INDEX_DIM):
        raise ValueError(f"indexer queries are {list(queries.shape)}, not [tokens, 32, 128]")
    require_fp8(cache)
    tokens, width = len(queries), round_up(max(max_length, 1), PAGE)
    queries, head_weights = contiguous_rows(queries.flatten(1)), head_weights.contiguous()
    positions, requests = positions.contiguous(), requests.contiguous()
    selection = positions.new_empty(tokens, topk, dtype=torch.int32)
    step = max(1, INDEXER_SCRATCH_BYTES // (_BYTES_PER_SCORE * width))
    scores = queries.new_empty(min(step, tokens), width, dtype=torch.float32)
    target = target_of(cache.device)
    together = 1 if tokens <= _MOST_DECODED else 4
    for start in range(0, tokens, step):
        part, count = slice(start, start + step), min(step, tokens - start)
        groups = triton.cdiv(count, together)
        splits = min(triton.cdiv(4 * target.multiprocessors, groups), triton.cdiv(width, 4 * PAGE))
        launch(
            index_scores_kernel,
            (groups * splits,),
            *(queries[part], head_weights[part], cos_sin, positions[part], requests[part]),
            *(cache, slot_table, scores, count, groups, splits),
            *(queries.stride(0), cache.stride(0), slot_table.stride(0), width),
            TOPK=topk,
            TOKENS=together,
            NATIVE_FP8=target.has_fp8,
            num_warps=4,
        )
        top_k(scores[:count], positions[part], selection[part])
    return selection


def locate(selection: Tensor, slot_table: Tensor, requests: Tensor) -> Tensor:
    slots = torch.empty_like(selection, memory_format=torch.contiguous_format)
    width = 512
    launch(
        locate_kernel,
        (triton.cdiv(slots.numel(), width),),
        *(selection.contiguous(), slot_table, requests.contiguous(), slots),
        *(len(slots), slot_table.stride(0)),
        TOPK=slots.shape[1],
        WIDTH=width,
    )
    return slots


@triton.jit(
    do_not_specialize=["tokens", "groups", "splits", "table_stride"],
    do_not_specialize_on_alignment=["positions", "requests"],
)
def index_scores_kernel(
    queries: tl.tensor,
    head_weights: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    requests: tl.tensor,
    cache: tl.tensor,
    slot_table: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    query_stride: tl.tensor,
    page_stride: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    TOPK: tl.constexpr,
    TOKENS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Scores one split of the context for a few tokens. Scores past a token are undefined."""
    await_inputs(OVERLAP)
    first, split = tl.program_id(0) % groups * TOKENS, tl.program_id(0) // groups
    token = tl.minimum(first + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)
    lengths, owners = tl.load(positions + token).to(tl.int32) + 1, tl.load(requests + token)
    waiting = (lengths > TOPK) & (first + tl.arange(0, TOKENS) < tokens)
    request = tl.max(tl.where(waiting, owners, -1))
    if (request >= 0) & (split * 256 < tl.max(lengths)):
        starts = queries + token * query_stride
        query, weights = _queries(starts, head_weights, cos_sin, token, lengths, NATIVE_FP8)
        key = tl.arange(0, 64)
        while request >= 0:
            mine = waiting & (owners == request)
            pages = (tl.max(tl.where(mine, lengths, 0)) + 63) // 64
            pages_per_split = tl.maximum((pages + splits - 1) // splits, 4)
            table = slot_table + request.to(tl.int64) * table_stride
            end = tl.minimum(split * pages_per_split + pages_per_split, pages)
            for index in tl.range(split * pages_per_split, end, num_stages=5):
                page = cache + (tl.load(table + index * 64) // 64).to(tl.int64) * page_stride
                result = _score_page(page, query, weights, NATIVE_FP8)
                place = token[:, None] * width + (index * 64 + key[None, :])
                tl.store(scores + place, result, mine[:, None])
            waiting &= owners != request
            request = tl.max(tl.where(waiting, owners, -1))


@triton.jit
def _queries(
    starts: tl.tensor,
    head_weights: tl.tensor,
    cos_sin: tl.tensor,
    token: tl.tensor,
    lengths: tl.tensor,
    NATIVE_FP8: tl.constexpr,
) -> tl.tuple:
    """Rotated [tokens * 32, 128] queries in fp8, and head weights with all scales folded in."""
    rows: tl.constexpr = token.shape[0] * 32
    head = (token[:, None] * 32 + tl.arange(0, 32)[None, :]).reshape(rows)
    position = (lengths[:, None] - 1).broadcast_to(token.shape[0], 32).reshape(rows)
    heads = (starts[:, None] + tl.arange(0, 32)[None, :] * 128).reshape(rows)
    query = tl.load(heads[:, None] + tl.arange(0, 128)[None, :]).to(tl.float32)
    query = rotate(query, cos_sin + position.to(tl.int64) * 64)
    weights = tl.load(head_weights + head) * (32 * 128) ** -0.5
    codes, scales = to_fp8(query, NATIVE_FP8)
    return _operand(codes, NATIVE_FP8), weights * scales


@triton.jit
def _operand(codes: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float8e4nv, bitcast=True) if NATIVE_FP8 else from_e4m3(codes, False)


@triton.jit
def _score_page(
    page: tl.tensor, query: tl.tensor, weights: tl.tensor, NATIVE_FP8: tl.constexpr
) -> tl.tensor:
    """[tokens, 64]. A warp takes one token, or for a single token a quarter of the keys."""
    tokens: tl.constexpr = query.shape[0] // 32
    key, column = tl.arange(0, 64), tl.arange(0, 128)
    if tokens == 1:
        keys = tl.load(page + (tl.arange(0, 64).reshape(4, 16, 1) * 128 + column[None, None, :]))
    else:
        keys = tl.load(page + (key[None, :, None] * 128 + column[None, None, :]))
    keys = _operand(keys, NATIVE_FP8)
    batch: tl.constexpr = 4 if tokens == 1 else tokens
    keys = keys.broadcast_to(batch, keys.shape[1], 128)
    query = query.reshape(tokens, 32, 128).permute(0, 2, 1).broadcast_to(batch, 128, 32)
    products = tl.dot(keys, query, tl.full([batch, keys.shape[1], 32], 0, tl.float32))
    result = tl.sum(tl.maximum(products, 0.0) * weights.reshape(tokens, 1, 32), 2)
    scales = tl.load((page + 64 * 128).to(tl.pointer_type(tl.float32)) + key)
    return result.reshape(tokens, 64) * scales[None, :]


@triton.jit(
    do_not_specialize=["tokens", "table_stride"], do_not_specialize_on_alignment=["requests"]
)
def locate_kernel(
    selection: tl.tensor,
    slot_table: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    table_stride: tl.tensor,
    TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    place = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    inside = place // TOPK < tokens
    position = tl.load(selection + place, inside, -1)
    request = tl.load(requests + place // TOPK, inside, 0).to(tl.int64)
    slot = tl.load(slot_table + request * table_stride + position, position >= 0, -1)
    tl.store(slots + place, slot, inside)
