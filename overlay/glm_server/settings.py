"""What the command line and the engine's processes agree on."""

from __future__ import annotations

import os
from pathlib import Path

from glm_server.errors import Refusal

ATTENTION_BACKEND = "sm120_sparse_mla"
KERNELS_VARIABLE = "GLM_SERVER_KERNELS"
INDEX_SHARING_VARIABLE = "GLM_SERVER_INDEX_SHARING"
PREFETCH_VARIABLE = "GLM_SERVER_PREFETCH"
PREFILL_OVERLAP_VARIABLE = "GLM_SERVER_PREFILL_OVERLAP"
LAUNCH_OVERLAP_VARIABLE = "GLM_SERVER_LAUNCH_OVERLAP"
OLDEST_CAPABILITY = (8, 0)
RENDEZVOUS_SCHEME = "glm-server"


def is_on(variable: str, *, default: bool) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise Refusal(variable, f"is {value!r}", "set it to 1 or 0")
    return value == "1" if value else default


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glm-server"


def cpu_environment(ranks: int, kernels: str, drafts: bool) -> dict[str, str]:
    """What sglang needs to run on a CPU. Its processes read these as they import."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    environment = {
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks),
        "OMP_WAIT_POLICY": "PASSIVE",  # ranks share cores, and a spinning thread starves the rest
        "SGLANG_ROPE_CACHE_FP32": "1",
    }
    # sglang's speculative worker has small Triton kernels of its own.
    return environment | ({"TRITON_INTERPRET": "1"} if kernels == "triton" or drafts else {})
