"""Exact top-k as a tournament.

A program holds one segment of a row in registers, searches for the threshold that k of its scores
reach, and passes those on in order. Each round shrinks a row eightfold, and a row that fits one
segment is finished. There are no buckets to overflow, and ties always go to the lowest position.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.checkpoint.quant_types import round_up
from glm_server.kernels.triton.indexer.radix_top_k import radix_top_k
from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch, target_of
from glm_server.kernels.triton.runtime.primitives import load_sort_keys, ordered_bits
from glm_server.planning.kernel_memory import top_k_segment

_MOST_KEPT = 2048  # a segment of eight times as many fills a program's registers
_MOST_SPREAD_ROWS = 8  # more rows fill the card with their segments


def top_k(scores: Tensor, positions: Tensor, selection: Tensor) -> None:
    """Of each row's first `positions + 1` scores. The width of `scores` is a multiple of 16."""
    rows, topk = selection.shape
    if topk > _MOST_KEPT:
        raise ValueError(f"top-k is {topk}; the kernel keeps at most {_MOST_KEPT}")
    segment = top_k_segment(topk)
    if rows <= _MOST_SPREAD_ROWS and scores.shape[1] > segment:
        radix_top_k(scores, positions, selection)
        return
    room = triton.cdiv(2 * target_of(scores.device).multiprocessors, rows)
    origins, warps = None, max(1, segment // 1024)
    for round_number in range(32):
        segments = triton.cdiv(scores.shape[1], segment)
        # The last round never writes these; having them saves compiling a variant without.
        width = round_up(segments * topk, 16) if segments > 1 else 16
        kept, kept_origins = scores.new_empty(rows, width), selection.new_empty(rows, width)
        programs = min(segments, room)
        launch(
            top_k_kernel,
            (rows * programs,),
            *(scores, origins, positions, kept, kept_origins, selection),
            *(scores.shape[1], width, programs, round_number),
            TOPK=topk,
            SEGMENT=segment,
            THREADS=32 * warps,
            num_warps=warps,
        )
        if segments == 1:
            return
        scores, origins = kept, kept_origins


@triton.jit(
    do_not_specialize=["programs", "round_number"],
    do_not_specialize_on_alignment=["positions", "selection"],
)
def top_k_kernel(
    scores: tl.tensor,
    origins: tl.tensor,
    positions: tl.tensor,
    kept: tl.tensor,
    kept_origins: tl.tensor,
    selection: tl.tensor,
    width: tl.tensor,
    kept_width: tl.tensor,
    programs: tl.tensor,
    round_number: tl.tensor,
    TOPK: tl.constexpr,
    SEGMENT: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One round. `origins` holds the position that each score came from, after the first."""
    await_inputs(OVERLAP)
    row = (tl.program_id(0) // programs).to(tl.int64)
    count = tl.load(positions + row).to(tl.int32) + 1
    for _ in range(round_number):
        left = count // SEGMENT * TOPK + tl.minimum(count % SEGMENT, TOPK)
        count = tl.where(count > SEGMENT, left, 0)
    scores += row * width
    if origins is not None:
        origins += row * width
    for index in range(tl.program_id(0) % programs, (count + SEGMENT - 1) // SEGMENT, programs):
        first, last_round = index * SEGMENT, count <= SEGMENT
        size = tl.minimum(count - first, SEGMENT)
        out = kept + row * kept_width + index * TOPK
        out_origins = kept_origins + row * kept_width + index * TOPK
        if last_round:
            out_origins = selection + row * TOPK
        entry = tl.arange(0, SEGMENT // 8)
        chosen = entry
        if size > TOPK:
            if size <= SEGMENT // 4:
                _choose(scores + first, size, out_origins, TOPK, SEGMENT // 4, THREADS)
            elif size <= SEGMENT // 2:
                _choose(scores + first, size, out_origins, TOPK, SEGMENT // 2, THREADS)
            else:
                _choose(scores + first, size, out_origins, TOPK, SEGMENT, THREADS)
            tl.debug_barrier()
            chosen = tl.load(out_origins + entry, entry < TOPK, 0)
            tl.debug_barrier()
        chosen, real = first + chosen, entry < tl.minimum(size, TOPK)
        if not last_round:
            tl.store(out + entry, tl.load(scores + chosen, real), real)
        if origins is not None:
            chosen = tl.load(origins + chosen, real)
        tl.store(out_origins + entry, tl.where(real, chosen, -1), entry < TOPK)


@triton.jit
def _choose(
    scores: tl.tensor,
    size: tl.tensor,
    out: tl.tensor,
    TOPK: tl.constexpr,
    SIZE: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Write the places of the best TOPK of `size` scores, ascending."""
    place = tl.arange(0, SIZE)
    sort_keys = tl.minimum(load_sort_keys(scores + place, place < (size + 3) // 4 * 4), 0x7FFFFFFE)
    low = tl.min(tl.where(place < size, sort_keys, 0x7FFFFFFF))
    sort_keys = tl.where(place < size, sort_keys, -0x80000000)
    low, high, above = _threshold(sort_keys, low, tl.max(sort_keys) + 1, size, TOPK)

    sure, tied = sort_keys >= high, (sort_keys >= low) & (sort_keys < high)
    counts = tl.cumsum(tl.where(sure, 0x10000, tied.to(tl.int32)))
    ties = counts & 0xFFFF
    chosen = sure | (tied & (ties <= TOPK - above))
    target = (counts >> 16) + tl.minimum(ties, TOPK - above) - 1
    # Each thread loaded runs of four and stores singly. In this order no value changes thread.
    target = tl.where(chosen, target, -1).reshape(SIZE // 4 // THREADS, THREADS, 4)
    target = target.permute(0, 2, 1).reshape(SIZE)
    place = place // (4 * THREADS) * (4 * THREADS) + place % THREADS * 4 + place // THREADS % 4
    tl.store(out + target, place, target >= 0)


@triton.jit
def _threshold(
    sort_keys: tl.tensor, low: tl.tensor, high: tl.tensor, reached: tl.tensor, TOPK: tl.constexpr
) -> tl.tuple:
    """Narrows [low, high) until k keys reach `low`, or only ties are left. Counts those above.

    Interpolating finds it in a few passes. Halving takes over after that, to bound the worst case.
    """
    above = tl.full([], 0, tl.int32)
    passes = tl.full([], 0, tl.int32)
    while (reached > TOPK) & (low + 1 < high):
        bottom, top = (
            ordered_bits(low).to(tl.float32, bitcast=True),
            ordered_bits(high).to(tl.float32, bitcast=True),
        )
        fraction = tl.minimum(tl.maximum((reached - TOPK) / (reached - above), 0.1), 0.9)
        guess = ordered_bits((bottom + (top - bottom) * fraction).to(tl.int32, bitcast=True))
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        guess = tl.where((passes < 16) & (guess > low) & (guess < high), guess, middle)
        count = tl.sum((sort_keys >= guess).to(tl.int32))
        enough = count >= TOPK
        low, reached = tl.where(enough, guess, low), tl.where(enough, count, reached)
        high, above = tl.where(enough, high, guess), tl.where(enough, above, count)
        passes += 1
    return low, high, above
