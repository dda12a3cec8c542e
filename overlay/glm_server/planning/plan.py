"""Chooses how to split a model over cards, and says whether it fits."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from glm_server.base.errors import Refusal
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.quant_types import round_up
from glm_server.planning.budget import Budget, Workload, budget_of
from glm_server.planning.geometry import PAGE, SPARE_TOKENS
from glm_server.planning.offload import Offload
from glm_server.planning.splits import (
    check_drafting,
    check_offload,
    check_split,
    possible_splits,
    shard_counts,
    spreads_evenly,
)

# With no --context, a plan fits if it holds LEAST_CONTEXT tokens, and the planner accepts a slower
# split to reach AMPLE_CONTEXT.
LEAST_CONTEXT, AMPLE_CONTEXT = 8192, 131_072


@dataclass(frozen=True)
class Plan:
    model: Checkpoint
    cards: tuple[int, ...]
    workload: Workload  # with the plan's choice of shards and cache type
    tp: int
    stages: tuple[Budget, ...]
    asked: Workload

    @property
    def shards(self) -> int:
        return self.workload.shards or 1

    @property
    def pp(self) -> int:
        return len(self.stages)

    @property
    def offload(self) -> Offload:
        return self.stages[0].offload

    @property
    def expert_ram_bytes(self) -> int:
        return self.offload.ram_bytes * self.tp

    @property
    def flags(self) -> str:
        """The plan's choices, as the flags that a user would give."""
        shards = f" --cache-shards {self.shards}" * (self.shards > 1)
        fp8 = " --kv-cache-dtype fp8_e4m3" * (self.workload.fp8_cache and not self.asked.fp8_cache)
        return f"--tp {self.tp} --pp {self.pp}{shards}{fp8}"

    @property
    def max_tokens(self) -> int:
        """The size of the pool, which all requests share."""
        return max(min(stage.tokens for stage in self.stages), 0)

    @property
    def context_tokens(self) -> int:
        """The tokens of the pool that requests' contexts may add up to."""
        return max(self.max_tokens - SPARE_TOKENS, 0)

    @property
    def longest_context(self) -> int:
        return min(self.context_tokens, self.model.config.max_position_embeddings)

    @property
    def context(self) -> int:
        least = min(LEAST_CONTEXT, self.model.config.max_position_embeddings)
        each = self.context_tokens // self.workload.conversations // PAGE * PAGE
        return self.workload.context or max(min(self.longest_context, each), least)

    @property
    def wanted_tokens(self) -> int:
        return self.context * self.workload.conversations + SPARE_TOKENS

    @property
    def fits(self) -> bool:
        return self.wanted_tokens <= self.max_tokens

    @property
    def conversations(self) -> int:
        return self.context_tokens // self.context

    @property
    def shortfall(self) -> int:
        """The bytes that the fullest card lacks."""
        return max(0, *(stage.needed(self.wanted_tokens) - stage.memory for stage in self.stages))


def make_plan(model: Checkpoint, cards: Sequence[int], workload: Workload) -> Plan:
    """Returns the first candidate that holds `target_tokens`, or else the one that holds most.

    It prefers more cards, then wider tensor parallelism, then fewer shards. `cards` lists the same
    number of cards for each host, host by host.
    """
    longest = model.config.max_position_embeddings
    if workload.context and workload.context > longest:
        cause = f"longer than the model's {longest:,} tokens"
        raise Refusal(f"--context {workload.context}", cause, f"give at most {longest}")
    check_offload(model, workload)
    tried = []
    for fp8 in [False, True] if workload.may_use_fp8 else [workload.fp8_cache]:
        for plan in candidates(model, cards, workload, fp8=fp8):
            if plan.context_tokens >= target_tokens(plan):
                return plan
            tried.append(plan)
        best = max(tried, key=lambda plan: (plan.max_tokens, -plan.shortfall))
        if best.fits:
            break
    return best


def target_tokens(plan: Plan) -> int:
    """The size of cache for which the planner accepts a slower configuration."""
    ample = min(AMPLE_CONTEXT, plan.model.config.max_position_embeddings)
    return (plan.workload.context or ample) * plan.workload.conversations


def candidates(
    model: Checkpoint, cards: Sequence[int], workload: Workload, *, fp8: bool
) -> Iterator[Plan]:
    """Every configuration that `workload` allows, in the order of preference."""
    for tp, pp in _layouts(model, len(cards), workload):
        if workload.mtp:
            check_drafting(model, tp, pp)
        each, in_use = len(cards) // workload.hosts, tp * pp // workload.hosts
        used = [card for index, card in enumerate(cards) if index % each < in_use]
        memories = [min(used[stage * tp : (stage + 1) * tp]) for stage in range(pp)]
        for shards in shard_counts(tp, workload.shards):
            chosen = replace(workload, shards=shards, fp8_cache=fp8)
            stages = _stages(model, chosen, tp, memories)
            yield _with_slots(Plan(model, tuple(cards), chosen, tp, stages, workload))


def _with_slots(plan: Plan) -> Plan:
    """What the KV cache leaves free goes to the experts' slots."""
    stage, offload = plan.stages[0], plan.stages[0].offload
    if not offload.sizes or plan.asked.expert_slots:
        return plan
    free = stage.memory - stage.needed(round_up(target_tokens(plan) + SPARE_TOKENS, PAGE))
    offload = replace(offload, slots=offload.slots + offload.more_slots_in(free - 1))
    return replace(plan, stages=(replace(stage, offload=offload),))


def _layouts(model: Checkpoint, cards: int, workload: Workload) -> list[tuple[int, int]]:
    layers = model.config.num_hidden_layers
    if workload.tp:
        check_split(model, workload.tp)
    if workload.pp and workload.pp > layers:
        raise Refusal(f"--pp {workload.pp}", f"the model has {layers} layers", "give fewer stages")
    if (asked := (workload.tp or 1) * (workload.pp or 1)) > cards:
        subject = f"--tp {workload.tp or 1} --pp {workload.pp or 1}"
        raise Refusal(subject, f"needs {asked} cards, of {cards}", "lower them, or leave them out")
    hosts, layouts = workload.hosts, []
    widest = cards // (workload.pp or 1)
    widths = [workload.tp] if workload.tp else [n for n in possible_splits(model) if n <= widest]
    if not (usable_widths := [tp for tp in widths if shard_counts(tp, workload.shards)]):
        counts = ", ".join(map(str, shard_counts(widths[-1], None)))
        cause = f"must divide the cards that share a layer, and those are {widths[-1]}"
        remedy = f"give one of {counts}, or a --tp that it divides"
        raise Refusal(f"--cache-shards {workload.shards}", cause, remedy)
    for tp in usable_widths:
        most = min(cards // tp, layers)
        if workload.pp or workload.mtp or workload.expert_ram:
            depths = [workload.pp or 1]
        elif workload.tp:
            depths = [hosts, *range(1, hosts)]
        else:
            depths = list(range(most, 0, -1))
        usable = (pp for pp in depths if pp <= most and spreads_evenly(tp, pp, hosts))
        layouts += [(tp, pp) for pp in itertools.islice(usable, 1)]
    if not layouts:
        remedy = "make --pp a multiple of the hosts, or a divisor of them that --tp fills up"
        raise Refusal("this --tp and --pp", f"cannot be spread over {hosts} hosts", remedy)
    # A network is far slower than PCIe, so tensor parallelism stays within a host if it can.
    return sorted(layouts, key=lambda it: (it[1] >= hosts, it[0] * it[1], it[0]), reverse=True)


def _stages(
    model: Checkpoint, workload: Workload, tp: int, memories: list[int]
) -> tuple[Budget, ...]:
    count = model.config.num_hidden_layers
    cuts = [0, count + workload.mtp]
    if len(memories) > 1:
        layers = [budget_of(model, workload, tp, range(n, n + 1), 0) for n in range(count)]
        cuts = _balanced_cuts(layers, memories)
    spans = itertools.starmap(range, itertools.pairwise(cuts))
    return tuple(map(functools.partial(budget_of, model, workload, tp), spans, memories))


def _balanced_cuts(layers: list[Budget], memories: list[int]) -> list[int]:
    """The stage boundaries that maximize the tightest stage's cache, or minimize its shortfall."""
    fixed = layers[0].workspace + layers[0].reserve
    bare = [replace(layer, workspace=0, reserve=0) for layer in layers]

    def cuts_for(tokens: int) -> list[int] | None:
        sums = [0, *itertools.accumulate(max(layer.needed(tokens), 0) for layer in bare)]
        reachable = {0: [0]}  # the next stage's first layer: the cuts so far
        for memory in memories:
            reachable = {
                stop: [*cuts, stop]
                for start, cuts in reachable.items()
                for stop in range(
                    start + 1, bisect.bisect(sums, sums[start] + max(memory - fixed, 0))
                )
            }
        return reachable.get(len(bare))

    # Search negative counts of tokens too: they shrink every layer, so some count always fits.
    counts = range(-(1 << 40), 1 << 40)
    cuts = cuts_for(counts[bisect.bisect_left(counts, True, key=lambda n: not cuts_for(n)) - 1])
    assert cuts is not None
    return cuts
