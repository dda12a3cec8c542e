"""Whether `doctor` found sglang's PCIe all-reduce right, and faster than NCCL, on these cards."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from glm_server.base.environment import cache_folder
from glm_server.machine.driver import kernel_version
from glm_server.machine.gpus import Gpu
from glm_server.machine.interconnect import allows_peer_traffic

VARIABLE = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"
RANKS = (8, 4, 2)  # the group sizes that its kernels support


def environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Turns the PCIe all-reduce on if `doctor` has approved it for `gpus`.

    `gpus` is the server's only tensor-parallel group, or empty if it has several.
    """
    if not allows_peer_traffic():
        return {VARIABLE: "0"}
    return {VARIABLE: "1"} if VARIABLE not in os.environ and is_proven(gpus) else {}


def is_proven(gpus: Sequence[Gpu]) -> bool:
    try:
        return bool(json.loads(_file().read_text()) == _verdict(gpus))
    except (OSError, ValueError):
        return False


def remember(gpus: Sequence[Gpu]) -> None:
    _file().parent.mkdir(parents=True, exist_ok=True)
    _file().write_text(json.dumps(_verdict(gpus)))


def forget() -> None:
    _file().unlink(missing_ok=True)


def _file() -> Path:
    return cache_folder() / "pcie-all-reduce.json"


def _verdict(gpus: Sequence[Gpu]) -> dict[str, object]:
    return {
        "version": 1,
        "gpus": [gpu.uuid for gpu in gpus],
        "driver": kernel_version(Path("/")),
        "flashinfer": metadata.version("flashinfer-python"),
    }
