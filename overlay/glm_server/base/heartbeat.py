"""Signs of life from within a step, which may take minutes. They are the times of two files."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from glm_server.base.status import SUPERVISOR_SOCKET_VARIABLE

WORKING, SENT = "working", "sent"  # arithmetic got done; an output left for the HTTP server
_SOCKET = os.environ.get(SUPERVISOR_SOCKET_VARIABLE)
_next_beat = 0.0


def beat() -> None:
    """Cheap enough for any loop."""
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
