"""Shows the health check that a step is advancing, even if the step takes minutes.

Workers touch two files beside the supervisor's socket, and the HTTP server reads their times.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from glm_server.base.status import SUPERVISOR_SOCKET_VARIABLE

# The two files: the model computed something; the scheduler sent an output to the detokenizer.
WORKING, SENT = "working", "sent"
_SOCKET = os.environ.get(SUPERVISOR_SOCKET_VARIABLE)
_next_beat = 0.0


def beat() -> None:
    """Marks WORKING at most twice a second, so any loop can afford to call it."""
    global _next_beat
    if (now := time.monotonic()) > _next_beat:
        _next_beat = now + 0.5
        mark(WORKING)


def mark(name: str) -> None:
    if _SOCKET:
        with contextlib.suppress(OSError):
            Path(_SOCKET).with_name(name).touch()


def last(name: str) -> float:
    try:
        return Path(_SOCKET).with_name(name).stat().st_mtime if _SOCKET else 0
    except OSError:
        return 0
