"""Runs the lane, as root: python -m tests.provision [PYTEST ARGUMENTS]

A playbook's run keeps one core busy at most, so the whole lane runs as two halves side by side.
With arguments, it is one run of pytest.
"""

from __future__ import annotations

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.provision import images

_HERE = Path(__file__).parent
_PYTEST = ("unshare", "--net", sys.executable, "-m", "pytest", "-m", "provision")
_FIRST_HALF = _HERE / "test_proxmox.py", _HERE / "test_lxc.py"
_NEEDS_NO_IMAGE = _HERE / "test_two_hosts.py"


def _passes(*arguments: object) -> bool:
    """Prints the report in one piece, so that the halves' do not mix."""
    done = subprocess.run(
        [*_PYTEST, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(done.stdout.decode(errors="replace"), flush=True)
    return done.returncode == 0


def main(arguments: list[str]) -> int:
    images.require_tools()
    if arguments:
        images.prepare()
        return subprocess.run([*_PYTEST, "-o", f"testpaths={_HERE}", *arguments]).returncode
    with ThreadPoolExecutor(1) as other_half:
        runs = [other_half.submit(_passes, _NEEDS_NO_IMAGE)]
        images.prepare()
        ignored = (f"--ignore={path}" for path in (*_FIRST_HALF, _NEEDS_NO_IMAGE))
        runs.append(other_half.submit(_passes, _HERE, *ignored))
        results = [_passes(*_FIRST_HALF), *(run.result() for run in runs)]
    print("The provision lane", "passed." if all(results) else "FAILED; see the reports above.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
