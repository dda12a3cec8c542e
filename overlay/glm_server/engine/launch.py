"""The engine's main process: sglang's server, with sglang's arguments."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import psutil

from glm_server.access import Access
from glm_server.errors import exit_on_refusal
from glm_server.status import report_progress


def main() -> None:
    supervisor = psutil.Process().parent()
    # Workers inherit this, so that a SIGTERM to every process drains rather than cuts streams.
    # The HTTP server installs its own handler.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    report_progress("Importing sglang")
    # Not at the top: a spawned worker imports this module again, before it loads the plugin.
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_itself_when_parent_died, kill_process_tree

    kill_itself_when_parent_died()
    if psutil.Process().parent() != supervisor:
        sys.exit("glm-server: the supervisor has gone")
    load_plugins()
    from glm_server.engine.http.setup import protect
    from glm_server.engine.registration import wrap

    wrap({"sglang.srt.entrypoints.engine._set_envs_and_config": _fork_on_cpu})
    try:
        server_args = prepare_server_args(sys.argv[1:])
        with exit_on_refusal():
            protect(server_args, Access.take_over())
        report_progress("Starting the workers")
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _fork_on_cpu(stock: Callable[[Any], None], server_args: Any) -> None:
    stock(server_args)
    # Importing sglang in each worker is most of a CPU start. CUDA does not survive a fork.
    if server_args.device == "cpu":
        multiprocessing.set_start_method("fork", force=True)


if __name__ == "__main__":
    main()
