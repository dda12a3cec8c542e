"""The GPUs that this process may use, asked of NVML so that no CUDA context is made."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass

import pynvml

from glm_server.base.errors import Refusal

OLDEST_CAPABILITY = (8, 0)
_IDLE_BYTES = 64 << 20  # an allowance: even with no process, a few MiB are in use
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    index: int  # in PCI order
    uuid: str
    name: str
    capability: tuple[int, int]
    usable_bytes: int  # when it is idle
    free_bytes: int


def usable_bytes_of(nominal: int) -> int:
    """Estimates the usable bytes of a card from its nominal size, for `plan --gpus`.

    A "96 GB" card has 97,887 MiB, of which the driver reserves 638.
    """
    return max(nominal - nominal // 220 - (640 << 20) - _IDLE_BYTES, 1)


def visible_gpus() -> list[Gpu]:
    choice = os.environ.get("CUDA_VISIBLE_DEVICES")
    if choice is not None and choice.strip() in ("", "-1"):
        return []
    gpus = _installed_gpus()
    if choice is None or not gpus:
        return gpus
    return [_named(gpus, word.strip()) for word in choice.split(",") if word.strip()]


def _named(gpus: list[Gpu], word: str) -> Gpu:
    for gpu in gpus:
        if word == str(gpu.index) or (word.startswith("GPU-") and gpu.uuid.startswith(word)):
            return gpu
    remedy = f"list indexes from 0 to {len(gpus) - 1}, or UUIDs from `nvidia-smi -L`"
    raise Refusal("CUDA_VISIBLE_DEVICES", f"there is no GPU {word!r}", remedy)


def _installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        try:
            return list(itertools.starmap(_describe, enumerate(_permitted_handles())))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return []
        raise Refusal(
            "the NVIDIA driver", f"NVML fails: {error}", "run `glm-server doctor`"
        ) from None


def _permitted_handles() -> Iterator[object]:
    """NVML also counts the cards that a container may not open, and CUDA does not."""
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError_NoPermission):
            yield pynvml.nvmlDeviceGetHandleByIndex(index)


def _describe(index: int, handle: object) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    usable = memory.total - memory.reserved - _IDLE_BYTES
    return Gpu(index, uuid, name, (major, minor), usable, min(memory.free, usable))
