"""The model's collectives, on sglang's tensor-parallel group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from glm_server.model.collectives import Wait


class TensorParallelRanks:
    def __init__(self, group: Any) -> None:
        self._group, self.size, self.rank = group, group.world_size, group.rank_in_group

    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = self._group.all_reduce(x)
        return total

    def start_all_reduce(self, x: Tensor) -> Wait:
        wait: Wait = torch.distributed.all_reduce(
            x, group=self._group.device_group, async_op=True
        ).wait
        return wait

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        torch.distributed.all_gather(list(gathered), x, group=self._group.device_group)
        return gathered
