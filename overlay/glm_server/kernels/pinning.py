"""Host memory that a card can read by itself."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glm_server.base.errors import Refusal


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Exactly `size`, on the card's NUMA node. torch's own would round up to a power of two."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory, runtime = torch.frombuffer(pages, dtype=torch.uint8), torch.cuda.cudart()
    with _running_beside(device):  # a page lands on the node of the thread that touches it first
        status = runtime.cudaHostRegister(memory.data_ptr(), size, 0)
    if status != runtime.cudaError.success:
        raise pinning_refused("--expert-ram", size, runtime.cudaGetErrorString(status))
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


def pinning_refused(flag: str, size: int, why: str) -> Refusal:
    cause = f"{size:,} more bytes could not be pinned: {why}"
    return Refusal(flag, cause, "give less, or free some RAM")


def local_cores(address: str, root: Path = Path("/")) -> set[int]:
    """Of the PCI device at `address`. None are known in some sandboxes."""
    cores: set[int] = set()
    with contextlib.suppress(OSError, ValueError):
        for run in (root / f"sys/bus/pci/devices/{address}/local_cpulist").read_text().split(","):
            first, _, last = run.partition("-")
            cores.update(range(int(first), int(last or first) + 1))
    return cores


@contextlib.contextmanager
def _running_beside(device: torch.device) -> Iterator[None]:
    card: Any = torch.cuda.get_device_properties(device)
    allowed = os.sched_getaffinity(0)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    os.sched_setaffinity(0, local_cores(address) & allowed or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
