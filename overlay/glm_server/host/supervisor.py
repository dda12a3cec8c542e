"""Runs the engine and watches it from outside, for a terminal and for systemd alike."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from glm_server.host.client import Client
from glm_server.host.cluster import HostLeft, Link
from glm_server.status import SUPERVISOR_SOCKET_VARIABLE, notify_systemd, say

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK = 0.5
_READY, _STOPPING = "Ready", "Stopping"  # between hosts; any other message is a phase


@dataclass(frozen=True)
class Deadlines:
    """In seconds."""

    start: float = 1200  # without progress; first starts compile kernels for minutes
    stall: float = 120  # without one finished step, once serving
    drain: float = 60


class _Prober(threading.Thread):
    """sglang's /health passes when any step finishes, so a busy engine passes it too."""

    def __init__(self, client: Client | None, deadlines: Deadlines, warm_up: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self._client, self._deadlines, self._warm_up = client, deadlines, warm_up
        self.warming: str | None = None
        self.last_healthy: float | None = None
        self.done = threading.Event()

    def run(self) -> None:
        if self._client is None:
            return
        # Sampled, because flashinfer compiles its sampler on first use.
        sampling = {"max_new_tokens": 4, "ignore_eos": True, "top_p": 0.9, "top_k": 40}
        for number, length in enumerate(self._warm_up):
            body = {"input_ids": [number] * length, "sampling_params": sampling}
            while not self._client.answers("/generate", body, timeout=self._deadlines.start):
                if self.done.wait(_TICK):
                    return
            self.warming = f"Warming up: prompt {number + 1} of {len(self._warm_up)}"
        self.last_healthy = time.monotonic()
        while not self.done.wait(min(15, self._deadlines.stall / 4)):
            if self._client.answers("/health", timeout=self._deadlines.stall):
                self.last_healthy = time.monotonic()


class Supervisor:
    def __init__(
        self,
        client: Client | None,
        deadlines: Deadlines,
        warm_up: Sequence[int],
        serving: str,
        on_ready: Callable[[], None],
        links: Sequence[Link] = (),
    ) -> None:
        """It is ready once prompts of the lengths `warm_up` have been answered.

        Only the first host has a `client`. The others are ready when it is, and end when it does.
        """
        self._deadlines, self._serving, self._on_ready = deadlines, serving, on_ready
        self._prober = _Prober(client, deadlines, warm_up)
        self._links, self._is_first = links, client is not None
        self._stops = 0
        self._ready = False
        self._phase, self._phase_since = "Starting", time.monotonic()
        self._refusal: str | None = None
        self._warming: str | None = None
        self._stopped_by: str | None = None  # another host

    def run(self, command: Sequence[str], environment: Mapping[str, str], scratch: Path) -> int:
        """Returns the exit status, once no process of the engine is left."""
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_stop)
        inherited = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
        address = str(scratch / "status")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as self._messages:
            self._messages.bind(address)
            # A session of its own keeps Ctrl-C from the workers, and names them all for the end.
            self._engine = subprocess.Popen(
                command,
                env={**inherited, **environment, SUPERVISOR_SOCKET_VARIABLE: address},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                self._prober.start()
                return self._watch()
            except HostLeft as address:
                if self._stops:
                    return 0
                return _fail(f"the host {address} has stopped or failed; its log has the cause")
            finally:
                self._prober.done.set()
                self._kill_engine()

    def _count_stop(self, *_: object) -> None:
        self._stops += 1

    def _watch(self) -> int:
        while True:
            status = self._engine.poll()
            self._tick()
            if self._stops or self._stopped_by:
                return self._drain()
            if status is not None:
                return self._ended(status)
            self._hear_other_hosts()
            now, healthy = time.monotonic(), self._prober.last_healthy
            if healthy is not None:
                self._become_ready()
            if not self._ready and now - self._phase_since > self._deadlines.start:
                limit = f"{self._deadlines.start:g} s (--start-timeout)"
                return _fail(f"the start made no progress for {limit} after: {self._phase}")
            if healthy is not None and now - healthy > self._deadlines.stall:
                limit = f"{self._deadlines.stall:g} s (--stall-timeout)"
                return _fail(f"the engine is frozen: it finished no step in {limit}")

    def _become_ready(self) -> None:
        if not self._ready:
            self._ready = True
            for link in self._links if self._is_first else ():
                link.send(_READY)
            notify_systemd(READY=1, STATUS=self._serving)
            self._on_ready()

    def _hear_other_hosts(self) -> None:
        for link in self._links:
            while (phase := link.receive()) is not None:
                if phase == _READY:
                    self._become_ready()
                elif phase == _STOPPING:
                    self._stopped_by = link.address
                else:
                    self._advance(f"{link.address}: {phase}", heard_from=link)

    def _tick(self) -> None:
        notify_systemd(WATCHDOG=1)
        wait = _TICK
        while select.select([self._messages], [], [], wait)[0]:
            wait = 0
            kind, _, text = self._messages.recv(65536).decode(errors="replace").partition("=")
            if kind == "REFUSED":
                self._refusal = text
            else:
                self._advance(text)
        if (warming := self._prober.warming) and warming != self._warming:
            self._warming = warming
            self._advance(warming)

    def _advance(self, phase: str, heard_from: Link | None = None) -> None:
        if not self._ready:
            # A host that has loaded waits for as long as another advances.
            for link in self._links:
                if link is not heard_from:
                    link.send(phase)
            self._phase, self._phase_since = phase, time.monotonic()
            # A little past our own deadline, so that the failure is ours and has its cause.
            notify_systemd(
                STATUS=phase, EXTEND_TIMEOUT_USEC=int((self._deadlines.start + 30) * 1e6)
            )

    def _ended(self, status: int) -> int:
        # sglang's argument parser exits with 2 as well, having printed why.
        if self._refusal or (status == 2 and not self._ready):
            notify_systemd(STATUS=self._refusal or "sglang refused its arguments; see the log")
            return 2
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        when = "while serving" if self._ready else f"after: {self._phase}"
        return _fail(f"the engine {how} {when}; the log above has the cause")

    def _drain(self) -> int:
        notify_systemd(STOPPING=1, STATUS="Finishing open requests")
        self._prober.done.set()
        if self._ready:
            say(f"finishing open requests for up to {self._deadlines.drain:g} s; Ctrl-C stops now")
            if self._is_first:
                self._engine.terminate()
            else:  # its workers serve on while the first host drains
                self._links[0].send(_STOPPING)
            deadline = time.monotonic() + self._deadlines.drain
            while self._engine.poll() is None and self._stops < 2 and time.monotonic() < deadline:
                self._tick()
                self._hear_other_hosts()
        if not self._stops:
            raise HostLeft(self._stopped_by)
        notify_systemd(STATUS="Stopped")
        return 0

    def _kill_engine(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._engine.pid, signal.SIGKILL)
        self._engine.wait()
        # A worker holds its GPU memory until it is gone, and the next start needs that memory.
        deadline = time.monotonic() + 30
        while _group_is_alive(self._engine.pid) and time.monotonic() < deadline:
            time.sleep(0.05)


def _group_is_alive(group: int) -> bool:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _fail(cause: str) -> int:
    say(cause)
    notify_systemd(STATUS=f"Failed: {cause}")
    return 1
