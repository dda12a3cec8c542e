"""Sorts routes (a token's choice of an expert) into batches of one expert each, in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs
from glm_server.kernels.triton.runtime.launch import launch


def group_routes(expert_ids: Tensor, experts: int, size: int) -> tuple[Tensor, Tensor]:
    """Returns `batches` and `order`.

    A batch is (expert, start, count): up to `size` routes at `order[start:]`. Unused ones have
    expert -1, since the host must size the grid without knowing the ids.
    """
    routes = expert_ids.numel()
    batches = expert_ids.new_empty(min(routes, routes // size + experts), 3, dtype=torch.int32)
    order = expert_ids.new_empty(routes, dtype=torch.int32)
    width, warps = (512, 4) if routes <= 1024 else (4096, 8)
    arguments = expert_ids, batches, order, routes, len(batches), size
    launch(group_routes_kernel, (experts,), *arguments, WIDTH=width, num_warps=warps)
    return batches, order


@triton.jit(do_not_specialize=["routes", "batch_count", "size"])
def group_routes_kernel(
    expert_ids: tl.tensor,
    batches: tl.tensor,
    order: tl.tensor,
    routes: tl.tensor,
    batch_count: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    place = tl.arange(0, WIDTH)
    earlier = tl.full([WIDTH], 0, tl.int32)
    for first in range(0, routes, WIDTH):
        ids = tl.load(expert_ids + first + place, first + place < routes, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, routes, WIDTH):
        mine = tl.load(expert_ids + first + place, first + place < routes, -1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32)) - 1, first + place, mine)
        end += tl.sum(mine.to(tl.int32))

    # Both bounds leave each expert room for its batches, so the programs need not communicate.
    first_batch = tl.minimum(start, start // size + expert)
    last_batch = tl.minimum(end, end // size + expert + 1)
    if expert == tl.num_programs(0) - 1:
        last_batch = batch_count
    for first in range(first_batch, last_batch, 128):
        batch = first + tl.arange(0, 128)
        offset = start + (batch - first_batch) * size
        tl.store(batches + 3 * batch, tl.where(offset < end, expert, -1), batch < last_batch)
        tl.store(batches + 3 * batch + 1, offset, batch < last_batch)
        tl.store(batches + 3 * batch + 2, tl.minimum(end - offset, size), batch < last_batch)
