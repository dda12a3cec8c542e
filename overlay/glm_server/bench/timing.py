"""Timing as serving sees it: inside a CUDA graph, with the weights not in L2."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from glm_server.kernels.triton.runtime.graphs import capture

Call = Callable[[], object]
_MOST_COPIES = 64


def copies_to_leave_cache(size: int, device: torch.device) -> int:
    """How many inputs of `size` bytes to take turns with."""
    if device.type != "cuda":
        return 1
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MOST_COPIES, -(-4 * cache // size))


def microseconds(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of one call, when they all run back to back."""
    if device.type != "cuda":
        start = time.perf_counter()
        calls[0]()
        return (time.perf_counter() - start) * 1e6
    calls[0]()

    def in_turn() -> None:
        for call in calls:
            call()

    graph, _ = capture(in_turn)
    replays = 3 if replay_times(graph, 1)[0] > 5000 else 15
    return statistics.median(replay_times(graph, replays)) / len(calls)


def replay_times(graph: torch.cuda.CUDAGraph, times: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    graph.replay()  # so that the card is busy while the timed ones are queued
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [events[i].elapsed_time(events[i + 1]) * 1000 for i in range(times)]


def ceilings(device: torch.device) -> dict[str, float]:
    """A large copy, counting bytes read and written, and a large bf16 matmul."""
    size, side = (1 << 30, 8192) if device.type == "cuda" else (1 << 20, 64)
    source, target = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    copy = microseconds(
        [lambda: torch.add(source.view(torch.int32), 1, out=target.view(torch.int32))], device
    )
    matmul = microseconds([lambda: square @ square.T], device)
    return {"copy_gb_per_s": 2 * size / copy / 1e3, "bf16_tflops": 2 * side**3 / matmul / 1e6}
