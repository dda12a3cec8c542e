"""Python's bytecode, which all guests share. uv compiles none for the rig's symlinked packages."""

import runpy
import subprocess
import sysconfig
from pathlib import Path

from tests.provision.images import IMAGES

BYTECODE = IMAGES / "bytecode"


def lend_to(checkout: Path) -> None:
    """Gives that checkout's guests this environment's bytecode. Python replaces what is stale."""
    if not BYTECODE.exists():
        BYTECODE.mkdir()
        # Root and the service's user, on hosts and in guests, all write here, whatever their umask.
        subprocess.run(["setfacl", "--modify", "o::rwx,d:o::rwx,d:g::rwx", BYTECODE], check=True)
    bundle = runpy.run_path(str(checkout / "playbooks/plugins/lookup/glm_bundle.py"))
    name = bundle["_digest"](bundle["_files"](bundle["_ENVIRONMENT"]))
    if (environment := BYTECODE / "opt/glm-server/environments" / name).exists():
        return
    ours = Path(sysconfig.get_path("purelib"))
    for cache in ours.rglob("__pycache__"):
        theirs = environment / "lib/python3.11/site-packages" / cache.parent.relative_to(ours)
        theirs.mkdir(parents=True, exist_ok=True)
        for file in cache.glob("*.cpython-311.pyc"):
            (theirs / file.name).hardlink_to(file)
