"""What already serves on this machine: the installed service, or a server started by hand."""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path

import psutil

_UNIT = "glm-server.service"
_ROOT = Path("/opt/glm-server")
STOP_THE_SERVICE = f"{_UNIT} is running: use it, or run `systemctl stop glm-server` first"


def service_is_running_elsewhere() -> bool:
    try:
        if _UNIT in Path("/proc/self/cgroup").read_text():
            return False
        state = subprocess.run(["systemctl", "is-active", _UNIT], capture_output=True, timeout=1)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return state.stdout.strip() in (b"active", b"activating", b"deactivating")


def serving_commands() -> str:
    """The model of each running engine, and the service's own script, even while it is stopped."""
    running = (it.info["cmdline"] or () for it in psutil.process_iter(["cmdline"]))
    commands = [line for line in map(" ".join, running) if " --model-path" in line]
    return "\n".join([*commands, generation("current")])


def generation(link: str) -> str:
    """The script of the playbook's `current` or `previous` generation, if there is one."""
    with contextlib.suppress(OSError):
        return (_ROOT / link).read_text()
    return ""
