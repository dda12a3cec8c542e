"""What already serves on this machine: the installed service, or a server started by hand."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
import subprocess
from pathlib import Path

import psutil

from glm_server.base import environment
from glm_server.base.errors import Refusal

_UNIT = "glm-server.service"
_ROOT = Path("/opt/glm-server")
# The installed `glm-server` command sets this to the script that the service runs.
SCRIPT_VARIABLE = "GLM_SERVER_SERVICE_SCRIPT"
_GPU_VARIABLES = (
    *("NCCL_", "CUDA_", "SGLANG_", environment.LAUNCH_OVERLAP_VARIABLE),
    *(environment.PREFETCH_VARIABLE, environment.PREFILL_OVERLAP_VARIABLE),
)
STOP_THE_SERVICE = f"{_UNIT} is running: use it, or run `systemctl stop glm-server` first"


def service_is_running_elsewhere() -> bool:
    try:
        if _UNIT in Path("/proc/self/cgroup").read_text():
            return False
        state = subprocess.run(["systemctl", "is-active", _UNIT], capture_output=True, timeout=1)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return state.stdout.strip() in (b"active", b"activating", b"deactivating")


def adopt_gpu_variables() -> None:
    """Copies the service's GPU variables into this process, so that checks test its setup.

    A variable that is already set keeps its value.
    """
    if not (script := os.environ.get(SCRIPT_VARIABLE)):
        return
    try:
        words = shlex.split(Path(script).read_text(), comments=True)
    except OSError as error:
        cause = f"holds the service's settings, and cannot be read: {error.strerror}"
        raise Refusal(script, cause, "run this as root, or as the user glm-server") from None
    for word, assignment in itertools.pairwise(itertools.takewhile("exec".__ne__, words)):
        if word == "export" and assignment.startswith(_GPU_VARIABLES):
            os.environ.setdefault(*assignment.split("=", 1))


def serving_commands() -> str:
    """The command lines of running engines, and the service's script even if it is stopped."""
    running = (it.info["cmdline"] or () for it in psutil.process_iter(["cmdline"]))
    commands = [line for line in map(" ".join, running) if " --model-path" in line]
    return "\n".join([*commands, generation("current")])


def generation(link: str) -> str:
    """The script of the playbook's `current` or `previous` generation, if there is one."""
    with contextlib.suppress(OSError):
        return (_ROOT / link).read_text()
    return ""
