"""Times the commands that only read headers, on a hollow GLM-5.2: python -m benchmarks.headers"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from glm_server.checkpoint.local import open_model

RUNS = 5
# A child's peak includes its parent's memory at the fork, so the command reports its own.
_MEASURED = """
import atexit, re, sys
peak = lambda: re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
from glm_server.cli.main import main
main()
"""


def measure(*arguments: object) -> tuple[float, float]:
    """Median seconds, and peak megabytes."""
    seconds, peaks = [], []
    for _ in range(RUNS):
        start = time.perf_counter()
        command = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, check=False)
        assert result.returncode in (0, 1), result.stderr  # 1: it does not fit
        seconds.append(time.perf_counter() - start)
        peaks.append(int(result.stderr) * 1024 / 1e6)
    return statistics.median(seconds), max(peaks)


def main() -> None:
    from synthetic.hollow import write_hollow
    from synthetic.hollow_safetensors import write_hollow_nvfp4

    met = True
    with tempfile.TemporaryDirectory() as folder:
        models = (  # each with its targets, in seconds and megabytes
            ("6 shards", write_hollow(Path(folder, "few"), 310), 2, 300),
            ("1,809 shards", write_hollow(Path(folder, "many"), 1), 5, 300),
            ("NVFP4", write_hollow_nvfp4(Path(folder, "nvfp4")), 5, 500),
        )
        for label, first, target, most in models:
            start = time.perf_counter()
            open_model(first)
            print(f"{label}: headers read and checked in {time.perf_counter() - start:.2f} s")
            for command in (["inspect"], ["plan", "--gpus=8x96GiB"], ["plan", "--gpus=6x48GiB"]):
                seconds, megabytes = measure(*command, first)
                met &= seconds < target and megabytes < most
                figures = f"{seconds:.2f} s (target {target}), {megabytes:.0f} MB (target {most})"
                print(f"  {' '.join(command):<20} {figures}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
