"""Exact top-k of a few long rows, each spread over many programs.

Four launches find the k-th score, a byte at a time, by counting; a fifth writes the positions.
The tournament in `top_k.py` has fewer launches, but with few rows it leaves most SMs idle.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.kernels.triton.runtime.primitives import load_sort_keys, power_of_2


def radix_top_k(scores: Tensor, positions: Tensor, selection: Tensor) -> None:
    rows, topk = selection.shape
    programs = 32
    counts = selection.new_empty(rows, 4, programs, 256)
    states = selection.new_empty(rows, 4, 2 * programs)
    for known in range(5):
        launch(
            radix_top_k_kernel,
            (programs, rows),
            *(scores, positions, counts, states, selection, scores.shape[1]),
            TOPK=topk,
            KNOWN=known,
            PROGRAMS=programs,
            BLOCK=4096 if known == 4 else 2048,
            num_warps=16,
        )


@triton.jit
def _sort_keys(scores: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    """uint32, in the order of the scores."""
    return load_sort_keys(scores + place, place < end).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _settle_byte(
    counts: tl.tensor,
    states: tl.tensor,
    TOPK: tl.constexpr,
    KNOWN: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> tl.tuple:
    """The k-th key's first KNOWN bytes, and each program's count of keys above and equal."""
    program, byte = tl.arange(0, PROGRAMS), tl.arange(0, 256)
    found = tl.load(counts + ((KNOWN - 1) * PROGRAMS + program[:, None]) * 256 + byte[None, :])
    prefix, above = tl.full([], 0, tl.int32), tl.full([PROGRAMS], 0, tl.int32)
    if KNOWN > 1:
        before = states + (KNOWN - 2) * 2 * PROGRAMS
        prefix, above = tl.load(before + PROGRAMS), tl.load(before + program)
    reached = tl.cumsum(tl.sum(found, 0), reverse=True) + tl.sum(above)
    chosen = tl.max(tl.where(reached >= TOPK, byte, 0))
    above += tl.sum(tl.where(byte[None, :] > chosen, found, 0), 1)
    prefix = prefix << 8 | chosen
    if tl.program_id(0) == 0:
        state = states + (KNOWN - 1) * 2 * PROGRAMS
        tl.store(state + PROGRAMS, prefix)
        tl.store(state + program, above)
    equal = tl.sum(tl.where(byte[None, :] == chosen, found, 0), 1)
    return prefix.to(tl.uint32, bitcast=True), above, equal


@triton.jit(do_not_specialize_on_alignment=["positions", "selection"])
def radix_top_k_kernel(
    scores: tl.tensor,
    positions: tl.tensor,
    counts: tl.tensor,
    states: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    TOPK: tl.constexpr,
    KNOWN: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    program, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    scores, selection = scores + row * width, selection + row * TOPK
    counts, states = counts + row * 4 * PROGRAMS * 256, states + row * 8 * PROGRAMS
    length = tl.load(positions + row).to(tl.int32) + 1
    per_program = (length + 16 * PROGRAMS - 1) // (16 * PROGRAMS) * 16
    start, end = program * per_program, tl.minimum(program * per_program + per_program, length)
    if length > TOPK:
        if KNOWN > 0:
            prefix, above, equal = _settle_byte(counts, states, TOPK, KNOWN, PROGRAMS)
        if KNOWN < 4:
            found = tl.full([256], 0, tl.int32)
            for first in range(start, end, BLOCK):
                place = first + tl.arange(0, BLOCK)
                sort_keys, wanted = _sort_keys(scores, place, end) >> (24 - 8 * KNOWN), place < end
                if KNOWN > 0:
                    wanted &= sort_keys >> 8 == prefix
                found += tl.histogram((sort_keys & 255).to(tl.int32), 256, wanted)
            tl.store(counts + (KNOWN * PROGRAMS + program) * 256 + tl.arange(0, 256), found)
        else:
            earlier, room = tl.arange(0, PROGRAMS) < program, TOPK - tl.sum(above)
            taken, ties = tl.sum(tl.where(earlier, above, 0)), tl.sum(tl.where(earlier, equal, 0))
            for first in range(start, end, BLOCK):
                place = first + tl.arange(0, BLOCK)
                sort_keys = _sort_keys(scores, place, end)
                sure, tied = (
                    (sort_keys > prefix) & (place < end),
                    (sort_keys == prefix) & (place < end),
                )
                both = tl.cumsum(tl.where(sure, 0x10000, tied.to(tl.int32)))
                tie = ties + (both & 0xFFFF)
                target = taken + (both >> 16) + tl.minimum(tie, room) - 1
                tl.store(selection + target, place, sure | (tied & (tie <= room)))
                last = tl.max(both)
                taken, ties = taken + (last >> 16), ties + (last & 0xFFFF)
    elif KNOWN == 4:
        entry = tl.arange(0, power_of_2(TOPK))
        tl.store(
            selection + entry, tl.where(entry < length, entry, -1), (entry < TOPK) & (program == 0)
        )
