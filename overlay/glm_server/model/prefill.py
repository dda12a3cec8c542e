"""Two optimizations for long prefills under tensor parallelism.

The ranks divide the indexer's work, and all-reduces overlap with computation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glm_server.model.collectives import Collectives, Wait
from glm_server.model.step import LayerState, Step

HalfLayer = Callable[[LayerState, Step], LayerState]
# In multiples of top-k. For a shorter context, scoring takes less time than sending the selection.
_LEAST_SPLIT_CONTEXT = 8
# In multiples of top-k. Smaller halves would leave each expert too few tokens.
_LEAST_HALVED_TOKENS = 2


def select_across_ranks(
    select: Callable[[Tensor | slice], Tensor], step: Step, ranks: Collectives, topk: int
) -> Tensor:
    """Runs `select`, which chooses keys for the given tokens, with the tokens divided over ranks.

    Later tokens cost more, so they are dealt out round-robin.
    """
    tokens, is_long = len(step.positions), step.max_length >= _LEAST_SPLIT_CONTEXT * topk
    if ranks.size == 1 or not (step.is_prefill and is_long and tokens >= ranks.size):
        return select(slice(None))
    turns = torch.arange(0, tokens, ranks.size, device=step.positions.device)
    gathered = ranks.all_gather(select((turns + ranks.rank).clamp(max=tokens - 1)))
    return gathered.transpose(0, 1).flatten(0, 1)[:tokens]


def is_worth_halving(step: Step, ranks: Collectives, topk: int) -> bool:
    return ranks.size > 1 and step.is_prefill and len(step.positions) >= _LEAST_HALVED_TOKENS * topk


def run_in_halves(
    parts: Sequence[HalfLayer], state: LayerState, step: Step, ranks: Collectives
) -> LayerState:
    """Overlaps the all-reduce of one half of the tokens with the computation of the other."""
    middle = len(step.positions) // 2
    halves = slice(middle), slice(middle, None)
    states, steps = [state.of(half) for half in halves], [step.of(half) for half in halves]
    waits: list[Wait] = [lambda: None] * 2
    for part in parts:
        for i in 0, 1:  # in order, since the second half attends to the first
            waits[i]()
            states[i] = part(states[i], steps[i])
            waits[i] = ranks.start_all_reduce(states[i].hidden)
    for wait in waits:
        wait()
    return LayerState.joined([replace(each, selected_slots=None) for each in states])
