"""`glm-server patch`."""

from __future__ import annotations

import typer

from glm_server.patching.apply import missing_patches, set_patched

patch = typer.Typer(help="Manage the patches to the installed sglang.", no_args_is_help=True)


@patch.command()
def apply() -> None:
    """Apply every patch that is missing."""
    changed = set_patched(True)
    print(f"Patched {len(changed)} files." if changed else "Already patched.")


@patch.command()
def check() -> None:
    """Exit with 1 unless every patch is applied."""
    missing = missing_patches()
    print(f"Not applied: {', '.join(missing)}" if missing else "Every patch is applied.")
    raise typer.Exit(1 if missing else 0)


@patch.command()
def revert() -> None:
    """Restore the original sglang."""
    changed = set_patched(False)
    print(f"Restored {len(changed)} files." if changed else "Already original.")
