"""`glm-server serve`."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from glm_server.api.keys import KEY_VARIABLE
from glm_server.base.errors import Refusal
from glm_server.cli import options
from glm_server.cli.pull import pull_remote
from glm_server.hub.names import hub_name
from glm_server.serving.launch import Launch
from glm_server.serving.settings import Settings
from glm_server.serving.start import Start

_Words = Annotated[
    list[str] | None, typer.Argument(metavar="[MODEL] [SGLANG FLAGS]", help=options.MODEL_HELP)
]


@options.with_settings()
def serve(
    words: _Words = None,
    *,
    settings: Settings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the flags; print what would run.")
    ] = False,
) -> None:
    """Serve MODEL, or the built-in demo. Flags not listed here go to sglang."""
    start = Start(*_split(words or []), settings)
    if dry_run:
        start.rehearse()
        _print_command(start.admitted())
    else:
        raise typer.Exit(start.run(pull_remote))


def _split(words: list[str]) -> tuple[str | None, tuple[str, ...]]:
    if words and not words[0].startswith("-"):
        model, *flags = words
        if not model.strip():
            raise Refusal("MODEL", "is empty", "name a model, or leave it out for the demo")
    else:
        model, flags = None, words
    for word in flags:
        if (flag := word.partition("=")[0]) in ("--api-key", "--admin-api-key"):
            remedy = f"use --api-key-file or --admin-key-file, or set {KEY_VARIABLE}"
            raise Refusal(flag, "would show the key to every user of this machine", remedy)
        looks_like_model = word.endswith(".gguf") or (":" in word and hub_name(word))
        if flag in ("--model", "--model-path") or (looks_like_model and not model):
            raise Refusal(word, "stands among sglang's flags", "give MODEL first, with no flag")
    return model, tuple(flags)


def _print_command(launch: Launch) -> None:
    command = launch.command()
    for name, value in launch.environment(Path(tempfile.gettempdir()) / "glm-server-XXXX").items():
        print(f"{name}={shlex.quote(value)} \\")
    print(shlex.join(command).replace(" --", " \\\n  --"))
