"""Each kernel's share of a step, from torch's profiler."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from glm_server.kernels.triton.runtime.launch import KernelLaunch


def time_by_kernel(run: Callable[[], object], launches: Sequence[KernelLaunch]) -> dict[str, float]:
    """Launches overlap, so a kernel is charged from the end of the one before to its own end."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.start)
    labels: dict[str, deque[str]] = defaultdict(deque)
    for launch in launches:
        labels[launch.kernel.__name__].append(_label(launch))
    times: Counter[str] = Counter()
    end = kernels[0].time_range.start if kernels else 0
    for event in kernels:
        ours = labels[event.name]
        times[ours.popleft() if ours else "cuBLAS and torch"] += max(event.time_range.end - end, 0)
        end = max(end, event.time_range.end)
    return {label: time / times.total() for label, time in times.most_common()}


def _label(launch: KernelLaunch) -> str:
    name, options = launch.kernel.__name__.removesuffix("_kernel"), launch.options
    if "COLUMNS" not in options:
        return str(name)
    return f"{name} {options['ROWS'] + options.get('MORE_ROWS', 0)}x{options['COLUMNS']}"
