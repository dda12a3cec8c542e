"""The kit. Its peers are left out, since building them takes an hour."""

import shutil
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

_STAGES = """
import os, sys, time
print("began", sys.argv[1])
{"logprobs": os.abort, "replay": lambda: time.sleep(600), "kernels": lambda: None}[sys.argv[1]]()
"""


def test_a_stage_that_crashes_or_hangs_does_not_stop_the_rest(tmp_path):
    shutil.copy(ROOT / "benchmarks/kit/run.py", tmp_path)
    (tmp_path / "stages.py").write_text(_STAGES)
    command = [sys.executable, "run.py", "logprobs", "replay", "kernels", "--seconds", "3"]
    assert subprocess.run(command, cwd=tmp_path, timeout=60).returncode == 1
    lines = (tmp_path / "results/summary.txt").read_text().splitlines()
    assert [line.split(" s  ")[1] for line in lines] == [
        "FAILED",
        "stopped at its time limit",
        "ok",
    ]
    assert (tmp_path / "results/log.txt").read_text().count("began") == 3


def test_the_first_stages_share_one_limit(tmp_path):
    shutil.copy(ROOT / "benchmarks/kit/run.py", tmp_path)
    (tmp_path / "stages.py").write_text("import time\ntime.sleep(600)")
    subprocess.run([sys.executable, "run.py", "first", "--seconds", "2"], cwd=tmp_path, timeout=60)
    lines = (tmp_path / "results/summary.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["logprobs", "selfcheck", "rank-tp8"]
    assert all(line.endswith("time limit") for line in lines)


@pytest.mark.slow
def test_a_kit_without_peers_holds_all_that_it_needs(tmp_path):
    build = [sys.executable, "-m", "benchmarks.kit.build", "--out", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, timeout=600)

    def run(*stages):
        command = [sys.executable, "run.py", *stages]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1800)

    result = run("logprobs", "replay", "expert-ram")
    assert result.returncode == 0, result.stdout
    assert "without --peers" in result.stdout
    assert "just gpu-kit --peers" in run("llama-q4").stderr
