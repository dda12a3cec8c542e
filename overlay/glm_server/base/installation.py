"""How this copy was installed, which decides how to repair it."""

from __future__ import annotations

from pathlib import Path


def how_to_repair() -> str:
    """For a remedy. Only a checkout has `just`."""
    if (Path(__file__).parents[3] / "Justfile").exists():
        return "delete .venv and run `just setup`"
    return "install glm-server into a new environment, with its dependencies"
