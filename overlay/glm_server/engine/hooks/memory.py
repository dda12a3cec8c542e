"""Replaces sglang's own look at GPU memory and RAM, where it would work against the plan."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from glm_server.base.errors import exit_on_refusal
from glm_server.kernels.pinning import pinning_refused
from glm_server.machine.gpus import visible_gpus
from glm_server.serving.settings import engine_settings


def gpu_memory_mib(original: Callable[[], float]) -> float:
    """Asks NVML for the size of the smallest card.

    Without nvidia-smi, sglang would ask CUDA, which leaves the HTTP process holding a context on
    every card.
    """
    sizes = [gpu.usable_bytes >> 20 for gpu in visible_gpus()]
    return min(sizes) if sizes else original()


def ram_cache_budget(original: Callable[..., int], *args: Any, **options: Any) -> int:
    """Lifts sglang's limit on each rank's RAM cache, since `serve` has checked the total.

    sglang divides the free RAM by the number of ranks, even after other ranks have taken their
    part, so it can refuse a cache that fits.
    """
    return sys.maxsize if engine_settings().ram_cache else original(*args, **options)


@exit_on_refusal()
def pin_ram_cache(
    original: Callable[..., None], buffer: Tensor, *args: Any, **options: Any
) -> None:
    """Turns a failure to pin the RAM cache into a refusal."""
    try:
        original(buffer, *args, **options)
    except (RuntimeError, TypeError):  # sglang hits a TypeError while formatting its RuntimeError
        raise pinning_refused("--ram-cache", buffer.nbytes, "the driver refused") from None
