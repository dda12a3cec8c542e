"""Runs the engine only as far as its arguments, so that `--dry-run` refuses what a start would."""

from __future__ import annotations

import os
import subprocess
import sys

from glm_server.api.access import Access
from glm_server.serving.launch import Launch
from glm_server.serving.scratch import scratch_folder

DRY_RUN_VARIABLE = "GLM_SERVER_DRY_RUN"


def check_engine_arguments(launch: Launch, access: Access) -> None:
    with scratch_folder() as folder:
        own = launch.environment(folder) | access.hand_over(folder)
        result = subprocess.run(
            launch.command(),
            env=os.environ | own | {DRY_RUN_VARIABLE: "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if result.returncode:
        # Before its error, the parser prints hundreds of lines of usage.
        lines = result.stderr.splitlines()
        starts = ("glm-server: ", "sglang serve: error: ")
        first = next((n for n, line in enumerate(lines) if line.startswith(starts)), -20)
        print(*lines[first:], sep="\n", file=sys.stderr)
        if lines[first:][:1] and lines[first:][0].startswith(starts[1]):
            print("  fix: see `glm-server serve --help` and `sglang serve --help`", file=sys.stderr)
        raise SystemExit(2 if result.returncode == 2 else 1)
