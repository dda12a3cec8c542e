"""Runs a check in a process for each card."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed

Work = Callable[[torch.device], str]


def as_cuda_graph(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Captures `run` in a CUDA graph, as decode steps are, and returns its replay."""
    if device.type != "cuda":
        return run
    run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    return graph.replay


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
