"""Lists the checks, ordered so that a fault is reported before the faults that it causes.

To add one, write a function that returns a `Finding`, in the module for its subject, and yield its
result here. Checks read /proc, /sys and /dev under `root`, so that tests can fake a host.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.diagnostics.doctor import cuda, driver, environment, pci
from glm_server.diagnostics.finding import Finding
from glm_server.machine.gpus import visible_gpus
from glm_server.patching.apply import require_patches
from glm_server.patching.pins import PINS, check_pins


def run_checks(root: Path = Path("/")) -> Iterator[Finding]:
    cards = pci.nvidia_cards(root)
    # First, since a check of the GPUs compiles with it.
    yield environment.refusal_as_finding("toolchain", environment.check_toolchain)
    if cards or driver.kernel_version(root):
        yield from _check_gpus(root, cards)
        yield environment.check_memlock(root)
        yield environment.check_shared_memory(root)
    else:
        detail = "this machine has no NVIDIA GPU; only the demo and tiny models run on its CPU"
        yield Finding("cards", "skip", detail)
    pins = ", ".join(f"{name} {version}" for name, version in PINS.items())
    yield environment.refusal_as_finding("pins", check_pins, pins)
    yield environment.refusal_as_finding("patches", require_patches, "applied")


def _check_gpus(root: Path, cards: list[Path]) -> Iterator[Finding]:
    yield pci.check_binding(cards)
    yield from driver.check_module(root)
    yield pci.check_iommu(cards)
    yield pci.check_acs(cards)
    yield pci.check_link_widths(cards)
    if not driver.kernel_version(root):
        return
    yield driver.check_nodes(root)
    yield driver.check_hmm(root)
    yield driver.check_xids(root)
    yield (started := cuda.check_cu_init())
    if started.status != "ok":
        return
    try:
        gpus = visible_gpus()
    except Refusal as refusal:
        yield Finding("capability", "fail", f"{refusal.subject}: {refusal.cause}", "mend the above")
        return
    yield cuda.check_capability(gpus)
    yield cuda.check_host_copies()
    yield (summed := cuda.check_all_reduce(len(gpus)))
    if summed.status == "ok":
        yield cuda.check_pcie_all_reduce(gpus)
