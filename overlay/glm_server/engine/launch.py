"""The engine's main process: sglang's server, with sglang's arguments."""

from __future__ import annotations

import os
import sys


def main() -> None:
    # Each worker imports this module again, before it loads the plugin.
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    load_plugins()
    try:
        run_server(prepare_server_args(sys.argv[1:]))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    main()
