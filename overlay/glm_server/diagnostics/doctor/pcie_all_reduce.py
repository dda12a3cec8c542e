"""Checks the PCIe all-reduce with known data, and times it beside NCCL, as decode steps use them.

Prints the microseconds of both for each size, as JSON.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable

import torch
from torch import Tensor, distributed

from glm_server.checkpoint.full_size import HIDDEN
from glm_server.diagnostics.doctor.ranks import as_cuda_graph, on_every_rank

TOKENS = 1, 32
_TUNED_TOKENS = tuple(1 << power for power in range(8))
_CALLS, _ROUNDS = 50, 8
AllReduce = Callable[[Tensor], Tensor]


def _nccl_all_reduce(values: Tensor) -> Tensor:
    distributed.all_reduce(values)
    return values


def _make_pcie_all_reduce() -> AllReduce:
    from flashinfer.comm import PcieIpcAllReduceWorkspace

    assert distributed.group.WORLD is not None
    workspace = PcieIpcAllReduceWorkspace(
        distributed.group.WORLD, max(_TUNED_TOKENS) * HIDDEN, tune_batches=_TUNED_TOKENS
    )
    workspace.tune([HIDDEN])  # a server tunes too, and tuning runs every candidate kernel

    def add(values: Tensor) -> Tensor:
        # Graph capture uses another CUDA stream; nothing else runs meanwhile.
        workspace.rebind_stream()
        total: Tensor = workspace.all_reduce(values)
        return total

    return add


def _microseconds(add: AllReduce, tokens: int, device: torch.device) -> float:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    values = torch.zeros(_CALLS, tokens, HIDDEN, dtype=torch.bfloat16, device=device)
    sums: list[Tensor] = []

    def add_all() -> None:
        sums[:] = map(add, values)

    run, seconds = as_cuda_graph(add_all, device), []
    # Sums stay below 256, so bf16 holds them exactly in any order.
    cycle = (torch.arange(values.numel() + _ROUNDS, device=device) % 7).to(values.dtype)
    for round_ in range(_ROUNDS):
        pattern = cycle[round_ : round_ + values.numel()].view_as(values)
        values.copy_(pattern * (rank + 1))
        distributed.barrier()
        start = time.perf_counter()
        run()
        sums[-1][0, 0].item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
        if not torch.equal(torch.stack(sums), pattern * (ranks * (ranks + 1) // 2)):
            raise RuntimeError(f"rank {rank} received a wrong sum for {tokens} tokens")
    return min(seconds) / _CALLS * 1e6


def compare(device: torch.device) -> str:
    sums = {"pcie": _make_pcie_all_reduce(), "nccl": _nccl_all_reduce}
    return json.dumps(
        {name: [_microseconds(add, n, device) for n in TOKENS] for name, add in sums.items()}
    )


if __name__ == "__main__":
    on_every_rank(compare)
