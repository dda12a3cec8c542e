"""A least-recently-used cache of experts, updated on the GPU so that it works in a CUDA graph."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.slot_table import SlotTable
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.kernels.triton.runtime.primitives import power_of_2

_NEVER = tl.constexpr(1 << 62)
# 512 KiB in flight, several times what PCIe 5 needs to stay busy.
_COPIERS, _COPIED_WORDS = 64, 2048


def admit_experts(
    expert_ids: Tensor, slots: Tensor, table: SlotTable, evicts: bool, spills: bool
) -> tuple[Tensor, Tensor]:
    ids, experts = expert_ids.new_empty(expert_ids.shape), len(table.slot_of)
    copies = ids.new_empty(3, experts + 1, 2)
    launch(
        admit_kernel,
        (1,),
        *(expert_ids.contiguous(), slots.contiguous(), *vars(table).values(), ids, copies),
        ids.numel(),
        CHOICES=ids.shape[1],
        EXPERTS=experts,
        SLOTS=len(table.expert_in),
        EVICTS=evicts,
        SPILLS=spills,
        ROUTES=16,
    )
    return ids, copies


def copy_experts(copies: Tensor, source: Tensor, target: Tensor, sizes: tuple[int, ...]) -> None:
    launch(
        copy_experts_kernel,
        (_COPIERS,),
        *(copies, source.view(torch.int32), target.view(torch.int32)),
        WORDS=tuple(size // 4 for size in sizes),
        SOURCES=len(source) // sum(sizes),
        TARGETS=len(target) // sum(sizes),
        WIDTH=_COPIED_WORDS,
    )


@triton.jit
def _live_ids(
    expert_ids: tl.tensor,
    slots: tl.tensor,
    route: tl.tensor,
    routes: tl.tensor,
    CHOICES: tl.constexpr,
) -> tl.tensor:
    is_live = tl.load(slots + route // CHOICES, route < routes, 0) != 0
    return tl.where(is_live, tl.load(expert_ids + route, route < routes, -1), -1)


@triton.jit
def _write_list(out: tl.tensor, listed: tl.tensor, sources: tl.tensor, targets: tl.tensor) -> None:
    place = tl.cumsum(listed.to(tl.int32), 0)
    tl.store(out, tl.sum(listed.to(tl.int32)))
    tl.store(out + 2 * place, sources, listed)
    tl.store(out + 2 * place + 1, targets, listed)


@triton.jit(do_not_specialize=["routes"], do_not_specialize_on_alignment=["slots"])
def admit_kernel(
    expert_ids: tl.tensor,
    slots: tl.tensor,
    slot_of: tl.tensor,
    expert_in: tl.tensor,
    used_at: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    copies: tl.tensor,
    routes: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    EVICTS: tl.constexpr,
    SPILLS: tl.constexpr,
    ROUTES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program. The table stays in registers until every thread has read it."""
    await_inputs(OVERLAP)
    expert, slot = tl.arange(0, power_of_2(EXPERTS)), tl.arange(0, power_of_2(SLOTS))
    hits, misses = tl.load(counts), tl.load(counts + 1)
    place = tl.load(slot_of + expert, expert < EXPERTS, -1)
    owner = tl.load(expert_in + slot, slot < SLOTS, -1)
    age = tl.load(used_at + slot, slot < SLOTS, -1)
    asked, needed = tl.zeros_like(expert), tl.zeros_like(slot)
    for first in range(0, routes, ROUTES):
        wanted = _live_ids(expert_ids, slots, first + tl.arange(0, ROUTES), routes, CHOICES)
        asked |= tl.max((wanted[None, :] == expert[:, None]).to(tl.int32), 1)
        needed |= tl.max((wanted[None, :] == owner[:, None]).to(tl.int32), 1)
    missing = (asked > 0) & (place < 0)
    missed = tl.sum(missing.to(tl.int32))
    hit = tl.sum(asked) - missed
    if EVICTS:
        now = tl.max(age) + 1
        age = tl.where(slot < SLOTS, tl.where((needed > 0) & (owner >= 0), now, age), _NEVER)
        order = tl.cumsum(missing.to(tl.int32), 0)
        for turn in range(tl.minimum(missed, SLOTS - hit)):
            taken = tl.min(tl.where(age == tl.min(age), slot, SLOTS))
            is_next = missing & (order == turn + 1)
            place = tl.where(is_next, taken, tl.where(place == taken, -1, place))
            owner = tl.where(slot == taken, tl.sum(tl.where(is_next, expert, 0)), owner)
            age = tl.where(slot == taken, now, age)
    tl.debug_barrier()
    if EVICTS:
        tl.store(slot_of + expert, place, expert < EXPERTS)
        tl.store(expert_in + slot, owner, slot < SLOTS)
        tl.store(used_at + slot, age, slot < SLOTS)
    tl.store(counts, hits + hit)
    tl.store(counts + 1, misses + missed)
    stride: tl.constexpr = 2 * (EXPERTS + 1)
    _write_list(copies, missing & (place >= 0), expert, place)
    if SPILLS:
        _write_list(copies + stride, missing & (place < 0), expert, expert)
        _write_list(copies + 2 * stride, (asked > 0) & (place >= 0), place, expert)
    tl.debug_barrier()
    for first in range(0, routes, 8 * ROUTES):
        route = first + tl.arange(0, 8 * ROUTES)
        found = _live_ids(expert_ids, slots, route, routes, CHOICES)
        if not SPILLS:
            found = tl.load(slot_of + found, found >= 0, -1)
        tl.store(ids + route, found, route < routes)


@triton.constexpr_function
def _words_before(words: tuple[int, ...], section: int) -> int:
    return sum(words[:section])


@triton.jit(do_not_specialize_on_alignment=["copies"])
def copy_experts_kernel(
    copies: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    WORDS: tl.constexpr,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    for copy in range(tl.load(copies)):
        start = tl.load(copies + 2 * copy + 2).to(tl.int64)
        end = tl.load(copies + 2 * copy + 3).to(tl.int64)
        for i in tl.static_range(len(WORDS)):
            old = source + _words_before(WORDS, i) * SOURCES + start * WORDS[i]
            new = target + _words_before(WORDS, i) * TARGETS + end * WORDS[i]
            for first in range(tl.program_id(0) * WIDTH, WORDS[i], tl.num_programs(0) * WIDTH):
                word = first + tl.arange(0, WIDTH)
                tl.store(new + word, tl.load(old + word, word < WORDS[i]), word < WORDS[i])
