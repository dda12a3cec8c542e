"""The choice of each token's experts."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, target_of
from glm_server.kernels.triton.runtime.primitives import flip, inline, power_of_2

# Ranks below any real one, NaN included, so that an id is always an expert's.
_DROPPED, _TAKEN = tl.constexpr(-0x7FFFFFFF), tl.constexpr(-0x80000000)


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, rule.choices * rule.own_pieces, dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    some = 256 if target_of(logits.device).interpreted else 1
    launch(
        route_kernel,
        (triton.cdiv(tokens, some),),
        *(logits.contiguous(), bias, ids, weights, tokens),
        EXPERTS=experts,
        RULE=rule,
        TOKENS=some,
        num_warps=1,
    )
    return ids, weights


@inline
def _best(ranks: tl.tensor, index: tl.tensor) -> tl.tensor:
    """[tokens, 1]: the lowest index of each row's highest rank."""
    top = tl.max(ranks, 1, keep_dims=True)
    return tl.min(tl.where(ranks == top, index, 1 << 30), 1, keep_dims=True)


@inline
def _in_kept_groups(
    merits: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, RULE: tl.constexpr
) -> tl.tensor:
    """A group is worth the sum of its two best."""
    group = expert // (EXPERTS // RULE.groups)
    worth = tl.full(merits.shape, float("-inf"), tl.float32)
    for each in range(RULE.groups):
        own = tl.where(group == each, merits, float("-inf"))
        rest = tl.where(expert == _best(own, expert), float("-inf"), own)
        both = tl.max(own, 1, keep_dims=True) + tl.max(rest, 1, keep_dims=True)
        worth = tl.where(group == each, both, worth)
    kept = tl.full(merits.shape, 0, tl.int1)
    for _ in range(RULE.kept_groups):
        kept |= group == _best(tl.where(kept, float("-inf"), worth), group)
    return kept


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RULE: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.arange(0, power_of_2(EXPERTS))[None, :]
    offsets = tl.load(bias + expert, expert < EXPERTS, 0.0)
    await_inputs(OVERLAP)
    inside = (token < tokens) & (expert < EXPERTS)
    chances = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, inside, 0.0))
    merits = chances + offsets
    ranks = tl.maximum(flip(merits.to(tl.int32, bitcast=True)), _DROPPED + 1)
    if RULE.kept_groups < RULE.groups:
        ranks = tl.where(_in_kept_groups(merits, expert, EXPERTS, RULE), ranks, _DROPPED)
    ranks = tl.where(expert < EXPERTS, ranks, _TAKEN)
    places = tl.full(ranks.shape, -1, tl.int32)
    for place in tl.static_range(tl.constexpr(RULE.choices)):
        chosen = expert == _best(ranks, expert)
        places, ranks = tl.where(chosen, place, places), tl.where(chosen, _TAKEN, ranks)
    if RULE.normalized:
        chances /= tl.sum(tl.where(places >= 0, chances, 0.0), 1, keep_dims=True) + 1e-20
    route, inside = token * RULE.choices + places, inside & (places >= 0)
    first = (expert * RULE.pieces + (RULE.ranks - 1 - RULE.rank)) // RULE.ranks
    for piece in tl.static_range(tl.constexpr(RULE.own_pieces)):
        is_its = ((first + piece) * RULE.ranks + RULE.rank) // RULE.pieces == expert
        own = tl.where(is_its, first + piece, -1).broadcast_to(ranks.shape)
        tl.store(ids + route * RULE.own_pieces + piece, own, inside)
        tl.store(weights + route * RULE.own_pieces + piece, chances, inside)
