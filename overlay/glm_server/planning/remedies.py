"""What would make a model fit."""

from __future__ import annotations

from dataclasses import replace

from glm_server.planning.budget import Workload
from glm_server.planning.geometry import PAGE
from glm_server.planning.plan import Plan, make_plan
from glm_server.planning.sizes import format_bytes

_MOST_CARDS = 64
_LEAST_WORTH_SERVING = 1024
# What a user may have given, by its field of `Workload`. The split and the context have their own.
_OPTIONS = {
    "mtp": "--mtp",
    "prefill_chunk": "--chunked-prefill-size",
    "requests": "--max-running-requests",
    "float32": "--dtype",
    "shards": "--cache-shards",
}


def shortfall_of(plan: Plan) -> str:
    where = "of memory for a rank" if plan.load.on_cpu else "on the fullest card"
    return f"{format_bytes(plan.shortfall)} short {where}, for {plan.wanted_tokens:,} tokens"


def remedies_for(plan: Plan) -> list[str]:
    load, unsplit = plan.asked, replace(plan.asked, tp=None, pp=None, shards=None)

    def with_changes(changed: Workload, more_cards: int = 0) -> Plan:
        return make_plan(plan.model, plan.cards + (max(plan.cards),) * more_cards, changed)

    remedies = []
    for field, flag in _OPTIONS.items():
        without = replace(load, **{field: getattr(Workload, field)})
        if without != load and with_changes(without).fits:
            remedies.append(f"leaving out {flag}")
    if not load.fp8_cache and with_changes(replace(load, fp8_cache=True)).fits:
        remedies.append("an fp8 cache: --kv-cache-dtype fp8_e4m3")
    each = min(plan.longest_context, plan.max_tokens // load.conversations // PAGE * PAGE)
    if each >= _LEAST_WORTH_SERVING:
        remedies.append(f"less context: --context {each}")
    if plan.conversations:
        remedies.append(f"fewer conversations: --conversations {plan.conversations}")
    if load.on_cpu:
        remedies.append("GPUs: see `glm-server plan MODEL --gpus 4x96GiB`")
    elif unsplit != load and (other := with_changes(unsplit)).fits:
        remedies.append(f"another split: {other.flags}")
    elif load.hosts == 1:
        # Fewer cards than hold the weights are not worth planning.
        weights = sum(s.weights.bytes - s.weights.repeated for s in plan.stages) * plan.tp
        fewest = max((weights - sum(plan.cards)) // max(plan.cards), 1)
        for more in range(fewest, min(fewest + 8, _MOST_CARDS)):
            if with_changes(unsplit, more).fits:
                remedies.append(f"more cards: {more} more of {format_bytes(max(plan.cards))}")
                break
    return [*remedies, "a smaller quant, or an engine that offloads to RAM, such as llama.cpp"]
