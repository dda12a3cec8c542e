"""Times llama.cpp on a file, with its own `llama-batched-bench`."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.bench.model.settings import Case

PROGRAM = "llama-batched-bench"
_STEPS = 32
# llama.cpp's default of 512 makes a mixture of experts read all of its weights four times as often.
_MICRO_BATCH = 2048
# llama.cpp must prefill every request's context, which takes too long beyond this.
_MOST_CACHED_TOKENS = 128 * 8192


def time_llama_cpp(
    folder: Path, file: Path, cases: Sequence[Case], on_gpu: bool, *flags: str
) -> dict[Case, float]:
    """The microseconds of each case that it can run."""
    times = {}
    for context in sorted({case.context for case in cases}):
        batches = [c.batch for c in cases if c.context == context]
        # llama.cpp's warm-up is 16 tokens, so the first run is repeated.
        runs = [1, *sorted({max(n, 1) for n in batches if n * context <= _MOST_CACHED_TOKENS})]
        for row in _run(folder / PROGRAM, file, context, runs, on_gpu, *flags)[1:]:
            times[Case(row["pl"], context)] = row["t_tg"] / row["tg"] * 1e6
            if row["pl"] == runs[1]:
                times[Case(0, context)] = row["t_pp"] * 1e6
    return {case: times[case] for case in cases if case in times}


def _run(
    program: Path, file: Path, context: int, batches: list[int], on_gpu: bool, *flags: str
) -> list[dict]:
    options = {
        "-m": file,
        "-c": max(batches) * (context + _STEPS + 256),
        "-b": _MICRO_BATCH,
        "-ub": _MICRO_BATCH,
        "-npp": context,
        "-ntg": _STEPS,
        "-npl": ",".join(map(str, batches)),
        "-fa": "on",
        "-ngl": 999,
        "-dev": "CUDA0" if on_gpu else "none",  # a build with no CUDA then stops
        "--output-format": "jsonl",
    }
    words = [str(word) for option in options.items() for word in option]
    result = subprocess.run(
        [program.resolve(), *words, *flags, "-pps"],
        capture_output=True,
        text=True,
        errors="replace",
    )
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    if result.returncode or len(rows) != len(batches):
        cause = f"ran {len(rows)} of {len(batches)} batches:\n{result.stderr[-1500:]}"
        raise Refusal(program, cause, "use a release that knows glm-dsa, or fewer --layers")
    return rows
