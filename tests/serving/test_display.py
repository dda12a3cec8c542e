"""What a start prints, with a script in place of the engine."""

import os
import pty
import subprocess
import sys
import time

import pytest

from glm_server.serving.non_blocking_writer import NonBlockingWriter

_SUPERVISOR = """
import sys, tempfile
from pathlib import Path
from glm_server.serving.settings import Settings
from glm_server.serving.supervisor import Supervisor
engine = "import sys, time\\nfrom glm_server.base.status import *\\n" + sys.argv[1]
supervisor = Supervisor(None, Settings(verbose=len(sys.argv) > 2), [], "", None)
with tempfile.TemporaryDirectory() as folder:
    sys.exit(supervisor.run([sys.executable, "-c", engine], {}, Path(folder)))
"""
LOADING = "for n in range(101): report_progress(f'Loading: {n}%'); time.sleep(0.01)"


def supervised(engine, *verbose, **options):
    command = [sys.executable, "-c", _SUPERVISOR, engine, *verbose]
    options = options or {"capture_output": True, "text": True}
    return subprocess.run(command, timeout=60, **options)


def test_a_refusal_comes_without_the_log_and_a_warning_comes_once():
    warnings = "report_notice('warning: hot'); report_notice('warning: hot')"
    result = supervised(f"print('chatter'); {warnings}; report_refusal('no'); exit(2)")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "glm-server: warning: hot\nglm-server: no\n"


def test_a_flag_that_sglang_lacks_comes_without_its_usage():
    result = supervised("import argparse; argparse.ArgumentParser('it').parse_args(['--nope'])")
    assert (result.returncode, result.stderr) == (2, "it: error: unrecognized arguments: --nope\n")


def test_a_failure_shows_the_log_that_was_held_back():
    lines = supervised(f"print('chatter')\n{LOADING}\n1 / 0").stderr.splitlines()
    assert lines[:12] == [*(f"glm-server: Loading: {n}%" for n in range(0, 101, 10)), "chatter"]
    assert lines[-2].startswith("ZeroDivisionError")
    assert "exited with status 1 after: Loading: 100%" in lines[-1]


def test_verbose_passes_the_log_on_as_it_comes():
    result = supervised("print('out'); print('err', file=sys.stderr); exit(2)", "verbose")
    assert (result.stdout, result.stderr) == ("out\n", "err\n")


def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()
    supervised(LOADING, stderr=terminal, env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"})
    shown = os.read(screen, 1 << 20).decode(errors="replace")
    assert "━" in shown
    assert "glm-server: Loading" not in shown


def test_a_log_that_is_not_read_holds_nothing_up():
    _, unread = os.pipe()
    engine = "print('x' * (20 << 20)); exit(3)"
    assert supervised(engine, "verbose", stdout=unread, stderr=unread).returncode == 1


@pytest.mark.parametrize("megabytes", [1, 9])
def test_what_is_lost_is_counted(megabytes):
    reader, writer = os.pipe()
    output, read = NonBlockingWriter(writer), b""
    for _ in range(megabytes):
        output.write("x" * (1 << 20))
    time.sleep(0.1)
    while len(read) < megabytes << 20 and not read.endswith(b"lost\n"):
        read += os.read(reader, 1 << 20)
    lost = (megabytes << 20) - read.count(b"x")
    assert (lost == 0) if megabytes == 1 else f" {lost:,} bytes are lost".encode() in read
