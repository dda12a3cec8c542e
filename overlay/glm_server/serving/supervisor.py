"""Runs the engine and watches it from outside, for a terminal and for systemd alike."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from glm_server.base.status import CUT_REPLIES_SIGNAL, SUPERVISOR_SOCKET_VARIABLE, notify_systemd
from glm_server.checkpoint.stamps import Stamps
from glm_server.serving.client import Client
from glm_server.serving.cluster import HostLeft, Link
from glm_server.serving.display import STDERR, STDOUT, Display
from glm_server.serving.health_monitor import HealthMonitor
from glm_server.serving.scratch import lack_of_space
from glm_server.serving.settings import Settings
from glm_server.serving.warm_up import WarmUp

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK = 0.5
# Messages between hosts; any other message is a phase of the start.
_READY, _STOPPING = "Ready", "Stopping"


class Supervisor:
    def __init__(
        self,
        client: Client | None,
        settings: Settings,
        warm_up: WarmUp,
        serving: str,
        example: str | None,
        links: Sequence[Link] = (),
        files: Stamps | None = None,
    ) -> None:
        """The server is ready once the requests of `warm_up` have been answered.

        Only the first host has a `client`. The others are ready when it is, and stop when it does.
        """
        self._settings, self._serving, self._example = settings, serving, example
        self._monitor = HealthMonitor(client, settings, warm_up)
        self._links, self._is_first = links, client is not None
        self._files, self._stops = files, 0
        self._ready = False
        self._phase, self._phase_since = "Starting", time.monotonic()
        self._refusal: str | None = None
        self._warming: str | None = None
        self._stopped_by: str | None = None  # the address of another host that is stopping

    def run(self, command: Sequence[str], environment: Mapping[str, str], scratch: Path) -> int:
        """Returns the exit status, once no process of the engine is left."""
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_stop)
        inherited = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
        address = str(scratch / "status")
        own = {SUPERVISOR_SOCKET_VARIABLE: address, "PYTHONUNBUFFERED": "1"}
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as self._messages:
            self._messages.bind(address)
            # In its own session, the engine does not get Ctrl-C, and one signal to its process
            # group can kill every worker.
            self._engine = subprocess.Popen(
                command,
                env={**inherited, **environment, **own},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            assert self._engine.stdout and self._engine.stderr
            self._logs = {
                self._engine.stdout.fileno(): STDOUT,
                self._engine.stderr.fileno(): STDERR,
            }
            self._display = Display(verbose=self._settings.verbose)
            try:
                self._monitor.start()
                return self._watch()
            except HostLeft as address:
                if self._stops:
                    return 0
                return self._fail(
                    f"the host {address} has stopped or failed; its log has the cause"
                )
            finally:
                self._monitor.done.set()
                self._kill_engine()
                self._display.close()

    def _count_stop(self, *_: object) -> None:
        self._stops += 1

    def _watch(self) -> int:
        while True:
            status = self._engine.poll()
            self._tick()
            if self._stops or self._stopped_by:
                return self._drain()
            # Each worker reads the headers again, so the files must not change.
            if self._files and not self._ready:
                self._files.require_unchanged()
            if self._refusal:  # the other workers might wait for ever for the one that refused
                return self._refused()
            if status is not None:
                return self._ended(status)
            if self._monitor.failure:
                return self._fail(self._monitor.failure)
            self._poll_other_hosts()
            now, healthy = time.monotonic(), self._monitor.last_healthy
            if healthy is not None:
                self._become_ready()
            if not self._ready and now - self._phase_since > self._settings.start_timeout:
                limit = f"{self._settings.start_timeout:g} s (--start-timeout)"
                return self._fail(f"the start made no progress for {limit} after: {self._phase}")
            if healthy is not None and now - healthy > self._settings.stall_timeout:
                limit = f"{self._settings.stall_timeout:g} s (--stall-timeout)"
                return self._fail(f"the engine is frozen: it made no progress in {limit}")

    def _become_ready(self) -> None:
        if not self._ready:
            self._ready = True
            for link in self._links if self._is_first else ():
                link.send(_READY)
            notify_systemd(READY=1, STATUS=self._serving)
            self._read(0)  # the warm-up's log
            self._display.ready(self._serving, self._example)

    def _poll_other_hosts(self) -> None:
        for link in self._links:
            while (phase := link.receive()) is not None:
                if phase == _READY:
                    self._become_ready()
                elif phase == _STOPPING:
                    self._stopped_by = link.address
                else:
                    self._enter_phase(f"{link.address}: {phase}", heard_from=link)

    def _tick(self) -> None:
        notify_systemd(WATCHDOG=1)
        self._read(_TICK)
        if (warming := self._monitor.warming) and warming != self._warming:
            self._warming = warming
            self._enter_phase(warming)

    def _read(self, wait: float) -> None:
        """Reads the engine's messages and log. Returns within a tick even if more keeps coming."""
        deadline = time.monotonic() + _TICK
        while time.monotonic() < deadline:
            ready = select.select([self._messages.fileno(), *self._logs], [], [], wait)[0]
            if not ready:
                return
            wait = 0
            for source in ready:
                data = os.read(source, 65536)
                if source not in self._logs:
                    self._handle_message(data.decode(errors="replace"))
                elif data:
                    self._display.log(self._logs[source], data)
                else:
                    del self._logs[source]

    def _handle_message(self, message: str) -> None:
        kind, _, text = message.partition("=")
        if kind == "REFUSED":
            self._refusal = text
        elif kind == "NOTICE":
            self._display.notice(text)
        else:
            self._enter_phase(text)

    def _enter_phase(self, phase: str, heard_from: Link | None = None) -> None:
        if not self._ready:
            # Tell the other hosts, so that one that has loaded does not time out while this one
            # advances.
            for link in self._links:
                if link is not heard_from:
                    link.send(phase)
            self._phase, self._phase_since = phase, time.monotonic()
            if heard_from is None:
                self._display.phase(phase)
            # Give systemd a later deadline than ours, so that we time out first and report the
            # cause.
            notify_systemd(
                STATUS=phase, EXTEND_TIMEOUT_USEC=int((self._settings.start_timeout + 30) * 1e6)
            )

    def _refused(self) -> int:
        notify_systemd(STATUS=self._refusal or "sglang refused its arguments; see the log")
        self._display.refused(self._refusal)
        return 2

    def _ended(self, status: int) -> int:
        if status == 2 and not self._ready:  # sglang's argument parser, which has printed why
            return self._refused()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        when = "while serving" if self._ready else f"after: {self._phase}"
        cause = lack_of_space() or "the log above has the cause"
        return self._fail(f"the engine {how} {when}; {cause}")

    def _drain(self) -> int:
        notify_systemd(STOPPING=1, STATUS="Finishing open requests")
        self._monitor.done.set()
        if self._ready:
            limit = f"{self._settings.drain_timeout:g} s"
            self._display.say(f"finishing open requests for up to {limit}; Ctrl-C stops now")
            if self._is_first:
                self._engine.terminate()
            else:  # this host's workers keep serving while the first host drains
                self._links[0].send(_STOPPING)
            deadline = time.monotonic() + self._settings.drain_timeout
            while self._engine.poll() is None and self._stops < 2 and time.monotonic() < deadline:
                self._tick()
                self._poll_other_hosts()
        if not self._stops:
            raise HostLeft(self._stopped_by)
        notify_systemd(STATUS="Stopped")
        return 0

    def _fail(self, cause: str) -> int:
        self._read(0)
        self._display.failed(cause)
        notify_systemd(STATUS=f"Failed: {cause}")
        return 1

    def _kill_engine(self) -> None:
        if self._ready and self._is_first and self._engine.poll() is None:
            self._engine.send_signal(CUT_REPLIES_SIGNAL)
            time.sleep(_TICK)  # lets the error events reach the clients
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
