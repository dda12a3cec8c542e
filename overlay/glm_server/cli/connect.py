"""`glm-server connect`."""

from __future__ import annotations

import shlex
from typing import Annotated, Literal

import typer

from glm_server.api.agents import AGENTS, Server
from glm_server.api.keys import KEY_VARIABLE, find_key
from glm_server.base.status import say
from glm_server.cli import options
from glm_server.serving.client import Client, served_model, trust


def connect(
    agent: Annotated[
        Literal["claude", "codex", "opencode"],
        typer.Argument(metavar="AGENT", help="claude, codex or opencode."),
    ],
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://HOST:30000.")],
    api_key_file: options.ApiKeyFile = None,
    cacert: options.CaFile = None,
) -> None:
    """Print settings that point a coding agent at the server, with its real limits."""
    client = Client.at(url, find_key(api_key_file, KEY_VARIABLE, "api-key"), trust(cacert))
    write, advice = AGENTS[agent]
    print(write(Server(client.url, *served_model(client), needs_key=bool(client.key))))
    say(advice + f" Keep the key in {KEY_VARIABLE}." * bool(client.key))
    if cacert:
        variable = "SSL_CERT_FILE" if agent == "codex" else "NODE_EXTRA_CA_CERTS"
        say(f"For the agent to trust it: export {variable}={shlex.quote(str(cacert.absolute()))}")
