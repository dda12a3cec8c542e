"""Real servers for tests, on loopback."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from glm_server.diagnostics.selftest.temporary_server import free_port
from glm_server.serving.client import Client

ROOT = Path(__file__).parents[2]
GLM_SERVER = Path(sys.executable).with_name("glm-server")


def run_cli(*arguments, timeout=120, **environment):
    command = [GLM_SERVER, *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout)


def assert_refused(result, *phrases, status=2):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    for phrase in ("fix:", *phrases):
        assert str(phrase) in result.stderr


def wait_until(condition, seconds, what, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    folder: Path
    key: str | None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def request(self, path, body=None):
        return Client(self.url, self.key).request(path, body, timeout=900)

    def generate(self, ids, new_tokens, score_from=-1):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        scoring = {"return_logprob": True, "logprob_start_len": score_from}
        return self.request("/generate", {"input_ids": ids, "sampling_params": sampling, **scoring})

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def probe_environment(folder, probes):
    """Installs tests/support/probes.py as one more sglang plugin."""
    info = folder / "test_probes-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: test-probes\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\ntest_probes = tests.support.probes:install\n"
    )
    return {
        "PYTHONPATH": f"{folder}:{ROOT}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"),
        "PROBES": " ".join(probes),
        "PROBE_FOLDER": str(folder),
    }


@contextlib.contextmanager
def serving(
    folder,
    *arguments,
    probes=(),
    program=(GLM_SERVER, "serve"),
    key=None,
    ready="curl",
    port=None,
    start_seconds=420,
    **variables,
):
    port = port or free_port()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    environment |= probe_environment(folder, probes) if probes is not None else {}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*map(str, (*program, *arguments)), "--port", str(port)],
            stdout=log,
            stderr=log,
            cwd=folder,
            env=environment | variables,
        )
    server = Server(process, port, folder, key)
    try:
        wait_until(lambda: ready in server.log or process.poll() is not None, start_seconds, ready)
        assert process.poll() is None, server.log[-6000:]
        yield server
    finally:
        for _ in range(2):  # the second stops without draining
            process.terminate()
            time.sleep(0.2)
        process.wait(120)
