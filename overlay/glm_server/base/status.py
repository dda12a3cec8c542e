"""Status messages in sd_notify's format: from the engine to its supervisor, and on to systemd."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys

SUPERVISOR_SOCKET_VARIABLE = "GLM_SERVER_STATUS_SOCKET"
# The supervisor sends this to the HTTP server before killing it, so that open replies end with an
# error.
CUT_REPLIES_SIGNAL = signal.SIGUSR1


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(f"glm-server: {text}", file=sys.stderr, flush=True)


def report_progress(phase: str) -> None:
    """Tell the supervisor, if there is one, that the start is advancing."""
    _send(SUPERVISOR_SOCKET_VARIABLE, f"STATUS={phase}")


def report_notice(text: str) -> None:
    """A line of the log that the supervisor should show even in a quiet start."""
    _send(SUPERVISOR_SOCKET_VARIABLE, f"NOTICE={text}")


def report_refusal(refusal: object) -> None:
    _send(SUPERVISOR_SOCKET_VARIABLE, f"REFUSED={refusal}")


def notify_systemd(**fields: object) -> None:
    lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
    _send("NOTIFY_SOCKET", "\n".join(lines))


def _send(variable: str, text: str) -> None:
    if address := os.environ.get(variable):
        # The sender must keep running even if the listener has gone.
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.settimeout(1)
            sender.sendto(
                text.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address
            )
