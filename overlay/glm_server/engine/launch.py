"""The engine's main process: sglang's server, with sglang's arguments."""

from __future__ import annotations

import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from glm_server.api.access import Access
from glm_server.api.connections import raise_descriptor_limit
from glm_server.base.errors import Refusal, exit_on_refusal
from glm_server.base.status import CUT_REPLIES_SIGNAL, report_progress
from glm_server.serving.dry_run import DRY_RUN_VARIABLE


@contextmanager
def _refusing_arguments() -> Iterator[None]:
    """sglang reports a bad value with whichever exception is at hand."""
    try:
        yield
    except (ValueError, AssertionError, AttributeError, NotImplementedError, OSError) as error:
        cause = str(error) or traceback.format_exc(limit=-1)
        raise Refusal("sglang's flags", cause, "correct that flag, or leave it out") from None


def main() -> None:
    supervisor = psutil.Process().parent()
    # Workers inherit SIG_IGN, so a SIGTERM to every process lets open replies finish. The HTTP
    # server installs its own handler.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(CUT_REPLIES_SIGNAL, signal.SIG_IGN)
    raise_descriptor_limit()
    report_progress("Importing sglang")
    gc.disable()  # collecting takes a quarter of the imports' time, and finds next to nothing
    # Not at the top: a spawned worker imports this module again, before it loads the plugin.
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_itself_when_parent_died, kill_process_tree

    kill_itself_when_parent_died()
    if psutil.Process().parent() != supervisor:
        sys.exit("glm-server: the supervisor has gone")
    load_plugins()
    from glm_server.engine.hooks import table
    from glm_server.engine.http.setup import protect

    table.install(table.Where.HTTP_SERVER)
    try:
        with exit_on_refusal(), _refusing_arguments():
            server_args = prepare_server_args(sys.argv[1:])
            protect(server_args, Access.take_over())
            server_args.resolve_once()
            server_args.check_server_args()
        gc.freeze()
        gc.enable()
        if not os.environ.get(DRY_RUN_VARIABLE):
            report_progress("Starting the workers")
            run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
