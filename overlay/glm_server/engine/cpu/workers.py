"""How workers start on a CPU."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any


def fork_on_cpu(original: Callable[[Any], None], server_args: Any) -> None:
    original(server_args)
    # Fork, because importing sglang again in each worker is most of a CPU start. GPU workers must
    # still be spawned, since CUDA does not survive a fork.
    if server_args.device == "cpu":
        multiprocessing.set_start_method("fork", force=True)
