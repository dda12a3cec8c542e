"""Sends known data between ranks. A link can report itself healthy while writes never arrive."""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor, distributed

from glm_server.diagnostics.doctor.ranks import as_cuda_graph, on_every_rank

_SIZES = (12 << 10, 16 << 20)  # bytes: one token's hidden state, and roughly a prefill's
_ROUNDS = 8


def check_sums(device: torch.device) -> str:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    figures = []
    for size in _SIZES:
        seconds = []
        for round_ in range(_ROUNDS):
            pattern = (torch.arange(size // 4, device=device) % 251 + round_).float()
            values = pattern * (rank + 1)
            distributed.barrier()
            start = time.perf_counter()
            distributed.all_reduce(values)
            values[0].item()  # waits for the GPU
            seconds.append(time.perf_counter() - start)
            if not torch.equal(values, pattern * (ranks * (ranks + 1) // 2)):
                raise RuntimeError(f"rank {rank} received a wrong sum of {size:,} bytes")
        figures.append(f"{size >> 10:,} KiB in {statistics.median(seconds) * 1e6:,.0f} us")
    return f"right on {ranks} ranks: {', '.join(figures)}"


def check_exchanges(device: torch.device) -> None:
    """Checks the collectives for logits and cache shards, eagerly and in a CUDA graph.

    Then checks the send and receive between pipeline stages.
    """
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    senders = torch.arange(ranks, device=device)[:, None].expand(ranks, _SIZES[0] // 4).float()
    sent, total, gathered, swapped = (torch.zeros_like(senders) for _ in range(4))

    def exchange() -> None:
        distributed.all_reduce(total.copy_(sent))
        distributed.all_gather_single(gathered.view(-1), sent[0])
        distributed.all_to_all_single(swapped, sent)

    def require(name: str, received: Tensor, expected: Tensor) -> None:
        if not torch.equal(received, expected):
            raise RuntimeError(f"rank {rank} received wrong data in {name}")

    for round_, run in enumerate((exchange, as_cuda_graph(exchange, device)), 1):
        sent.copy_((senders * ranks + rank) * round_)
        run()
        require("an all-reduce", total, (senders * ranks**2 + sum(range(ranks))) * round_)
        require("an all-gather", gathered, senders * round_)
        require("an all-to-all", swapped, (rank * ranks + senders) * round_)
    if rank:
        distributed.recv(swapped, rank - 1)
        require("a hand-over", swapped, sent - round_)
    if rank < ranks - 1:
        distributed.send(sent, rank + 1)


def check_collectives(device: torch.device) -> str:
    figures = check_sums(device)
    check_exchanges(device)
    return figures


if __name__ == "__main__":
    on_every_rank(check_collectives)
