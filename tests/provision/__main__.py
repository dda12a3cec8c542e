"""Runs the lane, as root: python -m tests.provision [PYTEST ARGUMENTS]

A playbook's run keeps one core busy at most, so the whole lane runs as three parts side by side.
With arguments, it is one run of pytest.
"""

from __future__ import annotations

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.provision import bytecode, images

_HERE = Path(__file__).parent
_PYTEST = ("unshare", "--net", "--mount", sys.executable, "-m", "pytest", "-m", "provision")
_LONGEST = _HERE / "test_proxmox.py", _HERE / "test_metal.py"


def _passes(arguments: list[object]) -> bool:
    """Prints the report in one piece, so that the parts' do not mix."""
    done = subprocess.run(
        [*_PYTEST, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(done.stdout.decode(errors="replace"), flush=True)
    return done.returncode == 0


def main(arguments: list[str]) -> int:
    images.require_tools()
    images.prepare()
    bytecode.lend_to(images.ROOT)
    if arguments:
        return subprocess.run([*_PYTEST, "-o", f"testpaths={_HERE}", *arguments]).returncode
    the_rest = [_HERE, *(f"--ignore={path}" for path in _LONGEST)]
    parts = [*([path] for path in _LONGEST), the_rest]
    with ThreadPoolExecutor(len(parts)) as pool:
        passed = all(list(pool.map(_passes, parts)))
    print("The provision lane", "passed." if passed else "FAILED; see the reports above.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
