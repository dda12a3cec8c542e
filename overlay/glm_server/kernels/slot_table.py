"""Which of a layer's experts are in its slots on the card, and the copies that a step needs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# The lists of copies that `admit_experts` returns. A staging buffer has room for all experts.
RAM_TO_SLOTS, RAM_TO_STAGING, SLOTS_TO_STAGING = range(3)


@dataclass(frozen=True)
class SlotTable:
    slot_of: Tensor  # for each expert, or -1
    expert_in: Tensor  # for each slot, or -1
    used_at: Tensor  # for each slot, the number of the step that last used it
    counts: Tensor  # hits, then misses; in pinned RAM, so that reading them waits for no step

    @classmethod
    def empty(cls, experts: int, slots: int, device: torch.device) -> SlotTable:
        maps = (torch.full((n,), -1, dtype=torch.int32, device=device) for n in (experts, slots))
        slot_of, expert_in = maps
        counts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        return cls(slot_of, expert_in, torch.zeros_like(expert_in, dtype=torch.int64), counts)


def sections_of(buffer: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """A buffer of experts has all the gates, then all the ups, and so on. `sizes` are of one."""
    count = len(buffer) // sum(sizes)
    return [it.view(count, -1) for it in buffer.split([count * size for size in sizes])]
