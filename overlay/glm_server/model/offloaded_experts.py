"""One layer's experts in the host's RAM, with the most recently used in slots on the card."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from glm_server.kernels.matrix import FeedForward, PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.kernels.pinning import pinned_bytes
from glm_server.kernels.slot_table import (
    RAM_TO_SLOTS,
    RAM_TO_STAGING,
    SLOTS_TO_STAGING,
    SlotTable,
    sections_of,
)
from glm_server.model.step import Step


class OffloadedExperts:
    def __init__(self, ops: Ops, experts: FeedForward, slots: int) -> None:
        """Copies `experts`, which are on the card in the kernels' layout, to pinned RAM.

        It keeps no reference to them, so the card's copy can be freed.
        """
        self._ops, self.count, device = ops, experts[0].stack, experts[0].data.device
        fields = [it.data for it in experts] + [
            it.scales for it in experts if it.scales is not None
        ]
        self.sizes = tuple(field.nbytes // self.count for field in fields)
        self.ram = pinned_bytes(self.count * sum(self.sizes), device)
        for section, field in zip(sections_of(self.ram, self.sizes), fields, strict=True):
            section.copy_(field.view(self.count, -1).view(torch.uint8))
        self._slot_count, self._device = slots, device
        self._shapes = [_emptied(matrix) for matrix in experts]

    def make_slots(self) -> None:
        size, device = self._slot_count * sum(self.sizes), self._device
        self.slots = torch.zeros(size, dtype=torch.uint8, device=device)
        self.table = SlotTable.empty(self.count, self._slot_count, device)
        self._in_slots = self.matrices_in(self.slots)

    def matrices_in(self, buffer: Tensor) -> FeedForward:
        sections = sections_of(buffer, self.sizes)
        scales = (it.view(torch.float32).flatten() for it in sections[3:])
        gate, up, down = (
            replace(
                like,
                stack=len(data),
                data=data.view(like.data.dtype).view(-1, *like.data.shape[1:]),
                scales=None if like.scales is None else next(scales),
                is_overwritten=True,
            )
            for like, data in zip(self._shapes, sections, strict=False)
        )
        return gate, up, down

    def fetch(self, ids: Tensor, step: Step, staging: Tensor) -> tuple[FeedForward, Tensor]:
        """Brings only the experts `ids` to the card. Returns their matrices, and remapped ids.

        A prefill evicts nothing, so that decoding requests keep their experts in the slots. In a
        prefill, or if the slots might be too few, all of the step's experts go to `staging`. They
        are then summed together, so the result does not depend on which were cached.
        """
        ops, sizes, evicts = self._ops, self.sizes, not step.is_prefill
        spills = step.is_prefill or min(ids.numel(), self.count) > len(self.table.expert_in)
        ids, copies = ops.admit_experts(ids, step.slots, self.table, evicts, spills)
        if evicts:
            ops.copy_experts(copies[RAM_TO_SLOTS], self.ram, self.slots, sizes)
        if not spills:
            return self._in_slots, ids
        ops.copy_experts(copies[RAM_TO_STAGING], self.ram, staging, sizes)
        ops.copy_experts(copies[SLOTS_TO_STAGING], self.slots, staging, sizes)
        return self.matrices_in(staging), ids

    def copy_all(self, staging: Tensor, cached: Sequence[int]) -> int:
        """Copies every expert to `staging`, with the copy engine. Returns the bytes read from RAM.

        `cached` lists the experts in the first slots, which are copied from there instead.
        """
        in_slots = set(cached)
        groups = itertools.groupby(range(self.count), lambda expert: expert in in_slots)
        runs = [list(run) for is_cached, run in groups if not is_cached]
        places = self.table.expert_in[: len(cached)].long()
        buffers = (
            sections_of(it.view(torch.int32), tuple(n // 4 for n in self.sizes))
            for it in (self.ram, self.slots, staging)
        )
        for ram, slots, target in zip(*buffers, strict=True):
            for run in runs:
                target[run[0] : run[-1] + 1].copy_(ram[run[0] : run[-1] + 1], non_blocking=True)
            target.index_copy_(0, places, slots[: len(cached)])
        return (self.count - len(cached)) * sum(self.sizes)


def _emptied(matrix: PackedMatrix) -> PackedMatrix:
    scales = None if matrix.scales is None else matrix.scales[:0].clone()
    return replace(matrix, stack=0, data=matrix.data[:0].clone(), scales=scales)
