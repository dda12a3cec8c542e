"""Replaces sglang's own look at GPU memory and RAM, where it would work against the plan."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from glm_server.base.errors import exit_on_refusal
from glm_server.kernels.pinning import pinning_refused
from glm_server.machine.gpus import visible_gpus
from glm_server.serving.settings import handed_over


def gpu_memory_mib(original: Callable[[], float]) -> float:
    """With no nvidia-smi, sglang asks CUDA, and its HTTP process keeps a context on every card."""
    sizes = [gpu.usable_bytes >> 20 for gpu in visible_gpus()]
    return min(sizes) if sizes else original()


def ram_cache_budget(original: Callable[..., int], *args: Any, **options: Any) -> int:
    """`serve` has checked the sum. sglang gives each rank a share of what the others have left."""
    return sys.maxsize if handed_over().ram_cache else original(*args, **options)


@exit_on_refusal()
def pin_ram_cache(
    original: Callable[..., None], buffer: Tensor, *args: Any, **options: Any
) -> None:
    try:
        original(buffer, *args, **options)
    except (RuntimeError, TypeError):  # sglang raises the second while it words the first
        raise pinning_refused("--ram-cache", buffer.nbytes, "the driver refused") from None
