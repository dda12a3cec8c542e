"""Sums known data across ranks. A link can report itself healthy while writes never arrive."""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed

_SIZES = (12 << 10, 16 << 20)  # in bytes: one token of GLM-5, and a prefill's order of size
_ROUNDS = 8
Work = Callable[[torch.device], str]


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


def _run_rank(rank: int, work: Work, backend: str, ranks: int, folder: str) -> None:
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    distributed.init_process_group(backend, f"file://{folder}/ranks", world_size=ranks, rank=rank)
    result = work(device)
    distributed.barrier()
    distributed.destroy_process_group()
    if rank == 0:
        Path(folder, "result").write_text(result)


def on_every_rank(work: Work) -> None:
    """Takes the backend and the number of ranks from the command line, and prints rank 0's line."""
    backend, ranks = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        # Nothing has touched CUDA yet, so the ranks can fork.
        torch.multiprocessing.start_processes(
            _run_rank, (work, backend, ranks, folder), nprocs=ranks, start_method="fork"
        )
        print(Path(folder, "result").read_text())


if __name__ == "__main__":
    on_every_rank(check_sums)
