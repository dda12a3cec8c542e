"""Whether the installed service is what holds the GPUs or the port."""

from __future__ import annotations

import subprocess
from pathlib import Path

_UNIT = "glm-server.service"
STOP_THE_SERVICE = f"{_UNIT} is running: use it, or run `systemctl stop glm-server` first"


def service_is_running_elsewhere() -> bool:
    try:
        if _UNIT in Path("/proc/self/cgroup").read_text():
            return False
        state = subprocess.run(["systemctl", "is-active", _UNIT], capture_output=True, timeout=1)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return state.stdout.strip() in (b"active", b"activating", b"deactivating")
