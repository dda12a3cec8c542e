"""python -m tests.simulator COMMAND...: runs it, and all that it starts, on simulated cards."""

import os
import sys
from pathlib import Path

from tests.simulator import build
from tests.simulator.options import check_options


def _environment():
    cuda, _ = build.libraries()

    def first_in(name, *folders):
        return {name: os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(name)])))}

    return (
        # doctor's verdict on simulated cards must not replace the one on real cards.
        {"XDG_CACHE_HOME": str(build.FOLDER / "cache")}
        | dict(os.environ)
        # Preloaded, since torch finds its own runtime and NCCL by RPATH.
        | first_in("LD_PRELOAD", cuda)
        | first_in("LD_LIBRARY_PATH", cuda.parent)
        | first_in("PYTHONPATH", Path(__file__).with_name("site"), build.ROOT)
        | {"SGLANG_NCCL_SO_PATH": str(cuda), "SIMCARD_HOSTS": str(build.hosts())}
    )


def main(command):
    if not command:
        sys.exit(__doc__)
    check_options()
    try:
        os.execvpe(command[0], command, _environment())
    except OSError as error:
        sys.exit(f"simulator: {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
