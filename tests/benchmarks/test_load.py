import subprocess
import sys

import pytest

from tests.support.servers import ROOT


@pytest.mark.slow
def test_answers_under_load_equal_those_given_alone():
    command = [sys.executable, "-m", "benchmarks.load", "2", "--only-correctness"]
    command.append("--cache-shards=2")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "'equal': 102" in result.stdout
