"""CUDA graph capture for the self-check and the benchmark."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def capture(work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Without the garbage collection of `torch.cuda.graph`, which adds up over many graphs."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # earlier graphs' memory cannot be freed during a capture
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, work()
        finally:
            graph.capture_end()
