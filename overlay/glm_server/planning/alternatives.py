"""What else a plan could have chosen, what each choice costs a token, and why it chose this one."""

from __future__ import annotations

import itertools
from dataclasses import replace

from glm_server.planning.plan import Plan, candidates, target_tokens

_SHOWN_SPLITS = 3


def alternatives_to(plan: Plan) -> list[Plan]:
    """The first few splits, with each count of shards, and this split with the other cache type."""
    free = replace(plan.asked, shards=None)
    found = candidates(plan.model, plan.cards, free, fp8=plan.asked.fp8_cache)
    splits = itertools.groupby(found, lambda it: (it.tp, it.pp))
    others = [it for _, same in itertools.islice(splits, _SHOWN_SPLITS) for it in same]
    same_split = replace(plan.workload, tp=plan.tp, pp=plan.pp)
    others += candidates(plan.model, plan.cards, same_split, fp8=not plan.workload.fp8_cache)
    listed = {_choice_of(it): it for it in others if it.max_tokens}
    return list((listed | {_choice_of(plan): plan}).values())


def _choice_of(plan: Plan) -> tuple[int, int, int, bool]:
    return plan.tp, plan.pp, plan.shards, plan.workload.fp8_cache


def bytes_read(plan: Plan, context: int) -> int:
    """The bytes read to decode one token of one request.

    It counts one card of each stage, since a stage's cards read in parallel and the stages in turn.
    """
    config, total = plan.model.config, 0
    for stage in plan.stages:
        weights = stage.weights
        total += weights.bytes - weights.embedding - weights.experts
        total += weights.experts * config.num_experts_per_tok // config.n_routed_experts
        total += min(context, config.index_topk) * stage.latent_bytes_per_token
        total += context * stage.index_bytes_per_token
    return total


def collectives(plan: Plan) -> int:
    """The collectives for one token: all-reduces, shards' exchanges, and sends between stages."""
    layers = plan.model.config.num_hidden_layers
    return (2 * layers + 2) * (plan.tp > 1) + 2 * layers * (plan.shards > 1) + plan.pp - 1


def reason_for(plan: Plan) -> str:
    goal = f"{target_tokens(plan):,} tokens"
    if plan.context_tokens < target_tokens(plan):
        return f"No configuration holds {goal}, and this one comes closest."
    given = {"--tp": plan.asked.tp, "--pp": plan.asked.pp, "--cache-shards": plan.asked.shards}
    flags = " and ".join(flag for flag, value in given.items() if value)
    subject = "Of those that use the most cards, it" if plan.pp > 1 else "It"
    reason = f"{subject} is the widest split, with the fewest shards, that holds {goal}"
    reason += f", within your {flags}." if flags else "."
    if plan.workload.fp8_cache and not plan.asked.fp8_cache:
        reason += " The cache is in fp8, which is less exact, because none in bf16 holds them."
    return reason
