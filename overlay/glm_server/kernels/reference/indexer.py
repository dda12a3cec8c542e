"""The indexer: its key cache, its scores, and the choice of the best keys."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from glm_server.base.heartbeat import beat
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_NORM_EPS
from glm_server.kernels.reference.fp8 import from_fp8, to_fp8
from glm_server.kernels.reference.rope import rotate
from glm_server.planning.geometry import PAGE
from glm_server.planning.kernel_memory import INDEXER_SCRATCH_BYTES


def store_index_keys(
    cache: Tensor,
    slots: Tensor,
    keys: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
) -> None:
    keys = layer_norm(keys.float(), (INDEX_DIM,), norm_weight, norm_bias, INDEX_NORM_EPS)
    keys, slots = rotate(keys, cos_sin[positions])[slots > 0], slots[slots > 0]
    where = slots // PAGE, slots % PAGE
    if cache.dtype == torch.uint8:
        codes, scales = to_fp8(keys)
        _keys_of(cache)[where], _scales_of(cache)[where] = codes, scales[:, 0]
    else:
        _keys_of(cache)[where] = keys


def read_index_keys(cache: Tensor, slots: Tensor) -> Tensor:
    """fp32 [len(slots), 128]."""
    where = slots // PAGE, slots % PAGE
    keys = _keys_of(cache)[where]
    return from_fp8(keys, _scales_of(cache)[where][:, None]) if keys.dtype == torch.uint8 else keys


def index_scores(
    queries: Tensor, head_weights: Tensor, angles: Tensor, keys: Tensor, fp8: bool
) -> Tensor:
    """[T, len(keys)], with no causal mask. `angles` holds each token's row of `cos_sin`."""
    queries = rotate(queries.float(), angles[:, None])
    if fp8:
        queries = from_fp8(*to_fp8(queries))
    weights = head_weights * (queries.shape[1] * INDEX_DIM) ** -0.5
    return (weights[:, None] @ (queries @ keys.T).relu_())[:, 0]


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
    selection = positions.new_full((len(positions), topk), -1, dtype=torch.int32)
    fp8 = cache.dtype == torch.uint8
    for request in requests.unique().tolist():
        (tokens,) = torch.where(requests == request)
        length = int(positions[tokens].max()) + 1
        keys = read_index_keys(cache, slot_table[request, :length].long())
        for part in tokens.split(max(1, INDEXER_SCRATCH_BYTES // (8 * queries.shape[1] * length))):
            beat()
            angles = cos_sin[positions[part]]
            scores = index_scores(queries[part], head_weights[part], angles, keys, fp8)
            selection[part, : min(topk, length)] = _best(scores, positions[part, None], topk)
    return selection


def locate(selection: Tensor, slot_table: Tensor, requests: Tensor) -> Tensor:
    slots = slot_table[requests[:, None], selection.clamp(min=0)]
    return slots.masked_fill_(selection < 0, -1)


def _best(scores: Tensor, last: Tensor, topk: int) -> Tensor:
    unseen = torch.arange(scores.shape[1], device=scores.device) > last
    ranked = scores.masked_fill_(unseen, -torch.inf).argsort(dim=1, descending=True, stable=True)
    chosen = ranked[:, :topk].sort().values
    return chosen.masked_fill_(chosen > last, -1).int()


def _keys_of(cache: Tensor) -> Tensor:
    return cache[:, : PAGE * INDEX_DIM].unflatten(1, (PAGE, INDEX_DIM))


def _scales_of(cache: Tensor) -> Tensor:
    return cache[:, PAGE * INDEX_DIM :].view(torch.float32)
