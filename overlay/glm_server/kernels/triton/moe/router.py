"""The choice of each token's experts."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.kernels.triton.runtime.primitives import ordered_bits, power_of_2

# Sort keys below that of any score, even NaN, so that a real expert is always chosen.
_DROPPED, _TAKEN = tl.constexpr(-0x7FFFFFFF), tl.constexpr(-0x80000000)


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, rule.choices * rule.own_pieces, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    launch(
        route_kernel,
        (tokens,),
        *(logits.contiguous(), bias, ids, weights),
        EXPERTS=experts,
        RULE=rule,
        num_warps=1,
    )
    return ids, weights


@triton.jit
def _argmax(sort_keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The lowest index of the highest value."""
    top = tl.max(sort_keys)
    return tl.min(tl.where(sort_keys == top, index, 1 << 30))


@triton.jit
def _in_kept_groups(
    biased: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """A group is worth the sum of its two best."""
    group = expert // (EXPERTS // RULE.groups)
    worth = tl.full(biased.shape, float("-inf"), tl.float32)
    for each in range(RULE.groups):
        own = tl.where(group == each, biased, float("-inf"))
        rest = tl.where(expert == _argmax(own, expert), float("-inf"), own)
        both = tl.max(own) + tl.max(rest)
        worth = tl.where(group == each, both, worth)
    kept = tl.full(biased.shape, 0, tl.int1)
    for _ in range(RULE.kept_groups):
        kept |= group == _argmax(tl.where(kept, float("-inf"), worth), group)
    return kept


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, power_of_2(EXPERTS))
    offsets = tl.load(bias + expert, expert < EXPERTS, 0.0)
    await_inputs(OVERLAP)
    inside = expert < EXPERTS
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, inside, 0.0))
    biased = scores + offsets
    sort_keys = tl.maximum(ordered_bits(biased.to(tl.int32, bitcast=True)), _DROPPED + 1)
    if RULE.kept_groups < RULE.groups:
        sort_keys = tl.where(_in_kept_groups(biased, expert, EXPERTS, RULE), sort_keys, _DROPPED)
    sort_keys = tl.where(expert < EXPERTS, sort_keys, _TAKEN)
    places = tl.full(sort_keys.shape, -1, tl.int32)
    for place in tl.static_range(tl.constexpr(RULE.choices)):
        chosen = expert == _argmax(sort_keys, expert)
        places, sort_keys = tl.where(chosen, place, places), tl.where(chosen, _TAKEN, sort_keys)
    if RULE.normalized:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    route, inside = token * RULE.choices + places, inside & (places >= 0)
    first = (expert * RULE.pieces + (RULE.ranks - 1 - RULE.rank)) // RULE.ranks
    for piece in tl.static_range(tl.constexpr(RULE.own_pieces)):
        is_its = ((first + piece) * RULE.ranks + RULE.rank) // RULE.pieces == expert
        own = tl.where(is_its, first + piece, -1).broadcast_to(sort_keys.shape)
        tl.store(ids + route * RULE.own_pieces + piece, own, inside)
        tl.store(weights + route * RULE.own_pieces + piece, scores, inside)
