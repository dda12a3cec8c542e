"""Which release this copy is, and how it was installed."""

from __future__ import annotations

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_CHECKOUT = _PACKAGE.parents[1]


def commit() -> str | None:
    """The commit, from git in a checkout, or else from the file that the build wrote.

    The build and the playbook load this module by its path, so it may import only the standard
    library.
    """
    if (_CHECKOUT / ".git").exists() and shutil.which("git"):
        command = "git", "describe", "--always", "--dirty", "--exclude=*"
        found = subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True)
        return found.stdout.strip() or None
    return stamp.read_text().strip() if (stamp := _PACKAGE / "COMMIT").exists() else None


def version() -> str:
    return f"{metadata.version('glm-server')} ({commit() or 'an unknown commit'})"


def module_command(module: str, *arguments: str) -> list[str]:
    """Runs a module in this Python. -P keeps the working directory from shadowing modules."""
    return [sys.executable, "-P", "-m", module, *arguments]


def how_to_repair() -> str:
    """The remedy for a broken installation. Only a checkout has `just`."""
    if (_CHECKOUT / "Justfile").exists():
        return "delete .venv and run `just setup`"
    return "install glm-server into a new environment, with its dependencies"
