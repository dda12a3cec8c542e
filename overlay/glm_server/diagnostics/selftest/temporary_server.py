"""A server of the demo that lives for one trial, on a free loopback port."""

from __future__ import annotations

import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from glm_server.api.keys import KEY_VARIABLE
from glm_server.base.errors import Refusal
from glm_server.base.installation import module_command
from glm_server.serving.client import Client


class StartFailed(Exception):
    pass


def free_port() -> int:
    """A free port below the ephemeral range.

    The engine's own sockets could take an ephemeral port before its HTTP server listens.
    """
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise Refusal("127.0.0.1", "no port from 20000 to 29999 is free", "bring up loopback")


@contextmanager
def temporary_server(flags: Sequence[str], log: Path) -> Iterator[tuple[Client, psutil.Process]]:
    port = free_port()
    command = module_command("glm_server", "serve", *flags, f"--port={port}")
    not_ours = (KEY_VARIABLE, "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET")
    environment = {name: value for name, value in os.environ.items() if name not in not_ours}
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--drain-timeout=0"], stdout=output, stderr=output, env=environment
        )
    try:
        # No timeout is needed here: the server exits if its start stalls.
        while "Try:" not in (text := log.read_text(errors="replace")):
            if server.poll() is not None:
                raise StartFailed("\n".join(text.splitlines()[-40:]))
            time.sleep(0.5)
        yield Client(f"http://127.0.0.1:{port}"), psutil.Process(server.pid)
    finally:
        server.terminate()
        server.wait()
