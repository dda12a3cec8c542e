"""A least-recently-used cache of experts."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.kernels.slot_table import SlotTable, sections_of


def admit_experts(
    expert_ids: Tensor, slots: Tensor, table: SlotTable, evicts: bool, spills: bool
) -> tuple[Tensor, Tensor]:
    ids = expert_ids.where(slots[:, None] != 0, -1)
    asked = ids[ids >= 0].unique()
    hits, misses = asked[table.slot_of[asked] >= 0], asked[table.slot_of[asked] < 0]
    table.counts.add_(torch.tensor([len(hits), len(misses)], device="cpu"))
    admitted = misses[: len(table.expert_in) - len(hits) if evicts else 0]
    if evicts:
        now = table.used_at.max() + 1
        table.used_at[table.slot_of[hits]] = now
        taken = table.used_at.argsort(stable=True)[: len(admitted)].int()
        evicted = table.expert_in[taken]
        table.slot_of[evicted[evicted >= 0]] = -1
        table.slot_of[admitted], table.expert_in[taken], table.used_at[taken] = taken, admitted, now
    place = table.slot_of
    held, spilled = asked[place[asked] >= 0], misses[len(admitted) :]
    copies = ids.new_full((3, len(place) + 1, 2), -1)
    lists = (admitted, place[admitted]), (spilled, spilled), (place[held], held)
    for own, pairs in zip(copies, lists, strict=True):
        own[0], own[1 : 1 + len(pairs[0])] = len(pairs[0]), torch.stack(pairs, dim=1)
    return ids if spills else place[ids].where(ids >= 0, -1), copies


def copy_experts(copies: Tensor, source: Tensor, target: Tensor, sizes: tuple[int, ...]) -> None:
    (count, _), *pairs = copies.tolist()
    for old, new in zip(sections_of(source, sizes), sections_of(target, sizes), strict=True):
        for start, end in pairs[:count]:
            new[end] = old[start]
