"""`glm-server serve`."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from glm_server.cli import options
from glm_server.cli.pull import pull_remote
from glm_server.serving.launch import Launch
from glm_server.serving.settings import Settings
from glm_server.serving.start import Start


@options.with_settings()
def serve(
    words: options.Words = None,
    *,
    settings: Settings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the flags; print what would run.")
    ] = False,
) -> None:
    """Serve MODEL, or the built-in demo. Flags not listed here go to sglang."""
    start = Start(*options.model_and_flags(words), settings)
    if dry_run:
        start.check_engine_arguments()
        _print_command(start.checked_launch())
    else:
        raise typer.Exit(start.run(pull_remote))


def _print_command(launch: Launch) -> None:
    command = launch.command()
    for name, value in launch.environment(Path(tempfile.gettempdir()) / "glm-server-XXXX").items():
        print(f"{name}={shlex.quote(value)} \\")
    print(shlex.join(command).replace(" --", " \\\n  --"))
