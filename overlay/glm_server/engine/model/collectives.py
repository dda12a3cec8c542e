"""The model's collectives, on sglang's tensor-parallel group or a part of it."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, distributed

from glm_server.model.collectives import Wait


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group, self.size, self.rank = group, group.size(), group.rank()

    def all_reduce(self, x: Tensor) -> Tensor:
        distributed.all_reduce(x, group=self._group)
        return x

    def start_all_reduce(self, x: Tensor) -> Wait:
        wait: Wait = distributed.all_reduce(x, group=self._group, async_op=True).wait
        return wait

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        distributed.all_gather_single(gathered.view(-1), x.reshape(-1), group=self._group)
        return gathered

    def all_to_all(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        distributed.all_to_all_single(received, x.contiguous(), group=self._group)
        return received


class TensorParallelRanks(Ranks):
    """All-reduces through sglang's group coordinator, which picks among its implementations."""

    def __init__(self, coordinator: Any) -> None:
        super().__init__(coordinator.device_group)
        self._coordinator = coordinator

    def all_reduce(self, x: Tensor) -> Tensor:
        total: Tensor = self._coordinator.all_reduce(x)
        return total


@functools.cache  # the draft model reuses the target's group
def shard_group(coordinator: Any, count: int) -> Ranks:
    """The `count` consecutive tensor-parallel ranks, this one among them, that shard one cache."""
    if count == coordinator.world_size:
        return Ranks(coordinator.device_group)
    first = coordinator.rank_in_group // count * count
    members = coordinator.ranks[first : first + count]
    return Ranks(distributed.new_group(members, use_local_synchronization=True))
