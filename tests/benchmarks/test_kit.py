"""The kit's one command. Its stages are stood in for, since building the peers takes an hour."""

import shutil
import subprocess
import sys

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
