"""Runs the kit's stages, most valuable first. A CPU runs the model's at toy size."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

# These share one time limit. Each must have ended when this much of it has passed.
FIRST = {"logprobs": 0.25, "selfcheck": 0.7, "rank-tp8": 1.0}
LATER = "replay", "llama-iq2", "expert-ram", "llama-q4", "rank-tp4", "rank-tp6", "kernels"
_KIT, _MOST_SECONDS = Path(__file__).resolve().parent, 8 * 60


def _run_stage(name: str, out: Path, seconds: float) -> str:
    """In a process of its own, since a failed kernel spoils CUDA for the rest of one."""
    command = [sys.executable, "-u", str(_KIT / "stages.py"), name, str(out)]
    with (
        (out / "log.txt").open("ab", buffering=0) as log,
        tempfile.TemporaryDirectory() as scratch,  # a killed stage would leave its model behind
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=os.environ | {"TMPDIR": scratch},
        ) as stage,
    ):
        assert stage.stdout
        limit = threading.Timer(seconds, os.killpg, (stage.pid, signal.SIGKILL))
        limit.start()
        log.write(f"\n== {name}\n".encode())
        try:
            for line in stage.stdout:
                log.write(line)
                os.write(sys.stdout.fileno(), line)
        except KeyboardInterrupt:
            os.killpg(stage.pid, signal.SIGINT)
            raise
        finally:
            timed_out = limit.finished.is_set()
            limit.cancel()
    return "stopped at its time limit" if timed_out else "FAILED" if stage.returncode else "ok"


def _limits(names: Sequence[str], seconds: float) -> Iterator[tuple[str, float]]:
    """Each stage, and the seconds that it has at the moment when it is asked for."""
    for name in names:
        if name != "first":
            yield name, seconds
            continue
        start = time.monotonic()
        for stage, share in FIRST.items():
            yield stage, start + share * seconds - time.monotonic()


def main() -> int:
    known = "first", *FIRST, *LATER
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(known))
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--seconds", type=float, default=_MOST_SECONDS, help="for each stage")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(known):
        parser.error(f"no stage is called {min(unknown)}; use {', '.join(known)}")
    possible = [it for it in LATER if (_KIT / "peers").exists() or not it.startswith("llama")]
    if lacking := set(options.stages) & set(LATER) - set(possible):
        parser.error(f"{min(lacking)} needs llama.cpp; build the kit with `just gpu-kit --peers`")
    options.out.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for name, seconds in _limits(options.stages or ["first", *possible], options.seconds):
        print(f"\n== {name}", flush=True)
        start, outcome = time.monotonic(), _run_stage(name, options.out, seconds)
        outcomes.append((f"{name:12}{time.monotonic() - start:5.0f} s  {outcome}", outcome))
        (options.out / "summary.txt").write_text("".join(f"{line}\n" for line, _ in outcomes))
    print(f"\n{(options.out / 'summary.txt').read_text()}", end="")
    return int(any(outcome != "ok" for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
