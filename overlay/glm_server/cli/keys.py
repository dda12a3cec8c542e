"""`glm-server keys`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from glm_server.api.key_edits import add_key, revoke_key
from glm_server.api.key_file import parse, read_text
from glm_server.base.status import say
from glm_server.cli import options

keys = typer.Typer(help="Edit the key file. A running server follows it.", no_args_is_help=True)
_File = Annotated[Path, typer.Option("--api-key-file", readable=False, help="The key file.")]
_Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose key it is.")]


@keys.command()
def add(
    name: _Name,
    file: _File,
    role: Annotated[
        Literal["user", "metrics", "admin"],
        typer.Option(help="metrics opens only /metrics; admin opens every route."),
    ] = "user",
) -> None:
    """Make a key for NAME, and print it."""
    print(add_key(file, name, role).secret)


@keys.command("list")
def list_keys(file: _File, as_json: options.AsJson = False) -> None:
    """Show each key's name and role, and never the key."""
    found = parse(read_text(file, "api-key"), file)
    if as_json:
        return print(json.dumps([{"name": key.name, "role": key.role} for key in found], indent=2))
    for key in found:
        print(f"{key.name:{max(len(it.name) for it in found)}}  {key.role}")


@keys.command()
def revoke(name: _Name, file: _File) -> None:
    """Remove NAME's key. Replies that are under way finish."""
    revoke_key(file, name)
    say(f"Revoked the key of {name}.")
