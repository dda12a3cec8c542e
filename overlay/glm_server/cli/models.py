"""`glm-server models`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from glm_server.base.errors import Refusal
from glm_server.cli import options
from glm_server.hub.contents import contents, remove
from glm_server.hub.store import store_folder
from glm_server.machine.service import generation, serving_commands
from glm_server.planning.sizes import format_bytes

models = typer.Typer(help="List the downloaded models, or remove one.")


@models.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: options.AsJson = False) -> None:
    context.default_map = {"list": {"as_json": as_json}}
    if context.invoked_subcommand is None:
        list_models(as_json)


@models.command("list")
def list_models(as_json: options.AsJson = False) -> None:
    """List them, with their sizes."""
    commands = serving_commands()
    rows = [(it, "served" if it.is_read_by(commands) else it.state) for it in contents()]
    if as_json:
        facts = [
            {"name": it.name, "revision": it.revision, "bytes": it.bytes, "state": state}
            for it, state in rows
        ]
        return print(json.dumps(facts, indent=2))
    width = max((len(it.name) for it, _ in rows), default=0)
    for it, state in rows:
        print(f"{it.name:{width}}  {format_bytes(it.bytes):>11}  {it.revision[:12]}  {state}")
    print(f"{'They are in' if rows else 'No model has been pulled into'} {store_folder()}")


@models.command("remove")
def remove_model(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `glm-server models` shows it.")],
) -> None:
    """Delete one, unless it is being served."""
    stored = next((it for it in contents() if it.name.lower() == name.strip().lower()), None)
    if stored is None:
        remedy = "give a name that `glm-server models` lists"
        raise Refusal(name, f"is not in {store_folder()}", remedy)
    if stored.is_read_by(serving_commands()):
        raise Refusal(stored.name, "is being served", "serve another model first")
    size, served_before = format_bytes(stored.bytes), stored.is_read_by(generation("previous"))
    remove(stored)
    print(f"Removed {stored.name} ({size}).")
    if served_before:
        print("The generation before this one served it. Pull it again before a `just rollback`.")
