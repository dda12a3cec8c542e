"""Signals and faults, on real servers."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from glm_server.base.errors import TransientRefusal
from glm_server.demo.lines import DEMO_MODEL
from glm_server.serving.client import Client
from glm_server.serving.scratch import scratch_folder
from glm_server.serving.settings import Settings
from glm_server.serving.supervisor import Supervisor
from glm_server.serving.warm_up import WarmUp
from tests.support.servers import (
    GLM_SERVER,
    assert_refused,
    free_port,
    probe_environment,
    run_cli,
    serving,
    wait_until,
)

WARM_UP = WarmUp(8192, 128, 2048, compiles=False)


@pytest.fixture
def systemd():
    """The address of a stand-in for systemd's notification socket, and the lines that reach it."""
    address, lines = f"glm-server-test-{os.getpid()}-{time.monotonic()}", []

    def listen():
        while message := listener.recv(65536):
            lines.extend(message.decode().splitlines())

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{address}")
        threading.Thread(target=listen, daemon=True).start()
        yield f"@{address}", lines
        listener.sendto(b"", f"\0{address}")


def worker(server, name):
    return next(process for process in server.processes() if name in process.cmdline()[0])


def any_alive(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@contextlib.contextmanager
def streaming(server, tokens):
    body = {
        "text": "a",
        "stream": True,
        "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True},
    }
    with httpx.stream(
        "POST", f"{server.url}/generate", json=body, timeout=120, trust_env=False
    ) as reply:
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        yield map(json.loads, events)


@pytest.mark.parametrize("to_every_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_stop_finishes_streams_and_refuses_new_requests(tmp_path, systemd, to_every_process):
    address, told = systemd
    with serving(tmp_path, NOTIFY_SOCKET=address) as server, streaming(server, 600) as events:
        assert len(server.log.partition("  curl")[0].splitlines()) < 12, server.log
        assert "warning" not in server.log
        workers = server.processes()
        for process in (server.process, *(workers if to_every_process else ())):
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Draining" in server.log, 30, "the drain")
        late = httpx.post(
            f"{server.url}/generate",
            json={"text": "a"},
            headers={"Origin": "https://a.example"},
            trust_env=False,
        )
        assert late.status_code == 503
        assert "access-control-allow-origin" not in late.headers
        assert [*events][-1]["meta_info"]["completion_tokens"] == 600
        assert server.process.wait(60) == 0
    assert not any_alive(workers)
    ready = told.index("READY=1")
    assert any(line.startswith("STATUS=Loading weights: 100%") for line in told[:ready])
    assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in told[:ready])
    assert told[ready + 1].startswith("STATUS=Serving the demo")
    assert told[ready + 1].endswith(server.url)
    assert {"WATCHDOG=1", "STOPPING=1"} <= set(told[ready:])


def test_a_busy_engine_is_left_alone_and_a_frozen_one_is_ended(tmp_path):
    with serving(tmp_path, "--stall-timeout", 8) as server:
        with streaming(server, 60_000) as events:
            busy_until = time.monotonic() + 12
            assert any(time.monotonic() > busy_until for _ in events)
        workers = server.processes()
        worker(server, "scheduler").suspend()
        assert server.process.wait(60) == 1
    assert "frozen" in server.log
    assert not any_alive(workers)


@pytest.mark.slow
def test_a_step_may_outlast_the_stall_timeout_but_its_output_must_arrive(tmp_path):
    with serving(tmp_path, "--stall-timeout", 5, "--chunked-prefill-size", 16384) as server:
        body = {"input_ids": [7, 8, 9] * 3000, "sampling_params": {"max_new_tokens": 1}}
        assert server.request("/generate", body)["meta_info"]["prompt_tokens"] == 9000
        worker(server, "detokenizer").suspend()
        assert server.process.wait(60) == 1
    assert "frozen" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["detokenizer", "admission"])
def test_clients_that_come_and_go_do_not_hide_a_stuck_engine(tmp_path, stuck):
    with serving(tmp_path, "--stall-timeout", 6, probes=["never_admits"]) as server:
        if stuck == "detokenizer":
            worker(server, stuck).suspend()
        sampling = {"max_new_tokens": 60_000, "ignore_eos": True}
        body = {"input_ids": [7] * (77 + (stuck == "detokenizer")), "sampling_params": sampling}
        client, deadline = Client(server.url), time.monotonic() + 90
        while server.process.poll() is None:
            assert time.monotonic() < deadline
            assert not client.answers("/generate", body, timeout=1.5)
    assert "frozen" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("split", ["--tp=2", "--pp=2"])
def test_an_idle_server_stops_soon_and_leaves_nothing(tmp_path, split):
    with serving(tmp_path, split) as server:
        maps = (Path(f"/proc/{it.pid}/maps").read_text() for it in server.processes())
        shared = set(re.findall(r"/dev/shm/\S+", "".join(maps)))
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert shared
    assert [path for path in shared if Path(path).exists()] == []
    assert "Traceback" not in server.log
    assert "still alive" not in server.log  # after waiting 15 s for them


@pytest.mark.slow
def test_a_disk_that_fills_up_does_not_end_the_server(tmp_path):
    (disk := tmp_path / "a-path-that-is-too-long-for-a-unix-socket".ljust(110, "-")).mkdir()
    script = f'mount -t tmpfs -o size=8M disk {disk} && exec "$@"'
    program = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "-", GLM_SERVER, "serve"
    with serving(tmp_path, program=program, TMPDIR=str(disk)) as server:
        with pytest.raises(OSError, match="No space left"):
            Path(f"/proc/{server.process.pid}/root{disk}/filling").write_bytes(bytes(9 << 20))
        with streaming(server, 5) as events:
            assert [*events][-1]["meta_info"]["completion_tokens"] == 5
        assert "glm_server_requests" in httpx.get(f"{server.url}/metrics", trust_env=False).text
        assert Client(server.url).answers("/health", timeout=30)


def test_a_start_on_a_full_disk_names_it(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with (
        pytest.raises(TransientRefusal, match=f"{tempfile.gettempdir()} is full"),
        scratch_folder(),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("change", ["mv other.gguf m.gguf", "truncate -s 1M m.gguf"])
def test_a_file_that_changes_while_it_loads_ends_the_start(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO_MODEL, "m.gguf")
    Path("other.gguf").write_bytes(bytes(DEMO_MODEL.stat().st_size))
    variables = probe_environment(tmp_path, ["changes_the_file"]) | {"CHANGE": change}
    result = run_cli("serve", "m.gguf", "--device=cpu", "--port", free_port(), **variables)
    assert_refused(result, "m.gguf: it changed while loading", status=75)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scheduler", "detokenizer"])
def test_a_killed_worker_ends_the_server(tmp_path, name):
    # With no stall timeout to fall back on.
    with serving(tmp_path, "--stall-timeout", 9999) as server:
        workers = server.processes()
        worker(server, name).kill()
        assert server.process.wait(45) == 1
    assert not any_alive(workers)


@pytest.mark.slow
def test_a_killed_supervisor_leaves_no_worker(tmp_path):
    with serving(tmp_path) as server:
        workers = server.processes()
        server.process.kill()
        wait_until(lambda: not any_alive(workers), 30, "the workers to end")


@pytest.mark.slow
def test_a_port_that_is_taken_during_the_start_ends_it(tmp_path):
    port, probes = str(free_port()), probe_environment(tmp_path, ["takes_the_port"])
    result = run_cli("serve", "--device=cpu", "--port", port, timeout=300, PORT=port, **probes)
    assert result.returncode == 1
    assert "address already in use" in result.stderr


@pytest.mark.parametrize(
    ("engine", "status", "line"),
    [
        ("time.sleep(60)", 1, "the start made no progress for 3 s"),
        (
            "for n in range(5): report_progress(n); time.sleep(1)",
            1,
            "exited with status 0 after: 4",
        ),
        ("report_refusal('no: fix'); exit(2)", 2, "STATUS=no: fix"),
    ],
)
def test_a_start_that_does_not_finish(tmp_path, systemd, monkeypatch, engine, status, line):
    monkeypatch.setenv("NOTIFY_SOCKET", systemd[0])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    client = Client(f"http://127.0.0.1:{free_port()}")
    command = [sys.executable, "-c", f"import time\nfrom glm_server.base.status import *\n{engine}"]
    supervisor = Supervisor(client, Settings(start_timeout=3), WARM_UP, "", None)
    assert supervisor.run(command, {}, tmp_path) == status
    wait_until(lambda: line in "".join(systemd[1]), 5, line)


_ANSWERING_ENGINE = """
import http.server, sys
port, statuses = int(sys.argv[1]), map(int, sys.argv[2:])

class Engine(http.server.BaseHTTPRequestHandler):
    def do_GET(self, status=200, body=b'{"caller": "supervisor"}'):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET(next(statuses), b"its own words")

http.server.HTTPServer(("127.0.0.1", port), Engine).serve_forever()
"""


@pytest.mark.parametrize("answers", [["400"], ["503", "503", "401"]])
def test_an_answer_that_cannot_change_ends_the_start(tmp_path, systemd, monkeypatch, answers):
    monkeypatch.setenv("NOTIFY_SOCKET", systemd[0])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    port = free_port()
    command = [sys.executable, "-c", _ANSWERING_ENGINE, str(port), *answers]
    supervisor = Supervisor(Client(f"http://127.0.0.1:{port}"), Settings(), WARM_UP, "", None)
    assert supervisor.run(command, {}, tmp_path) == 1
    line = f"HTTP {answers[-1]} its own words"
    wait_until(lambda: line in "".join(systemd[1]), 5, line)


def test_another_server_on_its_port_is_not_taken_for_its_own(tmp_path, systemd, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", systemd[0])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    port, other = free_port(), _ANSWERING_ENGINE.replace("supervisor", "anonymous")
    supervisor = Supervisor(Client(f"http://127.0.0.1:{port}"), Settings(), WARM_UP, "", None)
    assert supervisor.run([sys.executable, "-c", other, str(port), "200"], {}, tmp_path) == 1
    wait_until(lambda: "another server has taken" in "".join(systemd[1]), 5, "the cause")
    assert "READY=1" not in systemd[1]
