"""What would make a model fit."""

from __future__ import annotations

import bisect
from dataclasses import replace

from glm_server.planning.budget import Workload
from glm_server.planning.geometry import PAGE
from glm_server.planning.offload import expert_bytes
from glm_server.planning.plan import Plan, make_plan
from glm_server.planning.sizes import GIB, format_bytes

_MOST_CARDS = 64
_LEAST_WORTH_SERVING = 1024
# Flags that cost memory, by their field in `Workload`. The split and the context have remedies of
# their own.
_OPTIONS = {
    "mtp": "--mtp",
    "prefill_chunk": "--chunked-prefill-size",
    "requests": "--max-running-requests",
    "float32": "--dtype",
    "shards": "--cache-shards",
    "expert_slots": "--expert-slots",
}


def shortfall_of(plan: Plan) -> str:
    where = "of memory for a rank" if plan.workload.on_cpu else "on the fullest card"
    tokens = plan.context * plan.workload.conversations
    return f"{format_bytes(plan.shortfall)} short {where}, for {tokens:,} tokens"


def remedies_for(plan: Plan) -> list[str]:
    workload, unsplit = plan.asked, replace(plan.asked, tp=None, pp=None, shards=None)

    def with_changes(changed: Workload, more_cards: int = 0) -> Plan:
        return make_plan(plan.model, plan.cards + (max(plan.cards),) * more_cards, changed)

    remedies = []
    for field, flag in _OPTIONS.items():
        without = replace(workload, **{field: getattr(Workload, field)})
        if without != workload and with_changes(without).fits:
            remedies.append(f"leaving out {flag}")
    if not workload.fp8_cache and with_changes(replace(workload, fp8_cache=True)).fits:
        remedies.append("an fp8 cache: --kv-cache-dtype fp8_e4m3")
    each = min(plan.longest_context, plan.context_tokens // workload.conversations // PAGE * PAGE)
    if each >= _LEAST_WORTH_SERVING:
        remedies.append(f"less context: --context {each}")
    if plan.conversations:
        remedies.append(f"fewer conversations: --conversations {plan.conversations}")
    if workload.on_cpu:
        remedies.append("GPUs: see `glm-server plan MODEL --gpus 4x96GiB`")
    elif unsplit != workload and (other := with_changes(unsplit)).fits:
        remedies.append(f"another split: {other.flags}")
    elif workload.hosts == 1:
        # Fewer cards than hold the weights are not worth planning.
        weights = sum(s.resident_bytes - s.weights.repeated for s in plan.stages) * plan.tp
        fewest = max((weights - sum(plan.cards)) // max(plan.cards), 1)
        for more in range(fewest, min(fewest + 8, _MOST_CARDS)):
            if with_changes(unsplit, more).fits:
                remedies.append(f"more cards: {more} more of {format_bytes(max(plan.cards))}")
                break
    if size := _least_expert_ram(plan):
        unstaged = ", without --pp" * ((workload.pp or 1) > 1)
        remedies.append(f"experts in the host's RAM: --expert-ram {size}GiB{unstaged}")
    return [*remedies, "a smaller quant"]


def _least_expert_ram(plan: Plan) -> int | None:
    """The smallest --expert-ram, in GiB, with which the model fits."""
    workload = replace(plan.asked, pp=None)
    if workload.on_cpu or workload.hosts > 1:
        return None
    # Search a little past the experts' size, since ranks pad their slices.
    sizes = range(
        1, 3 + int(1.01 * sum(expert_bytes(plan.model, 1, workload.repacked).values())) // GIB
    )

    def fits(size: int) -> bool:
        return make_plan(plan.model, plan.cards, replace(workload, expert_ram=size * GIB)).fits

    return sizes[bisect.bisect_left(sizes, True, key=fits)] if fits(sizes[-1]) else None
