"""`glm-server check`."""

from __future__ import annotations

import itertools
from typing import Annotated

import typer

from glm_server.api.keys import KEY_VARIABLE, find_key
from glm_server.cli import options
from glm_server.cli.doctor import report
from glm_server.diagnostics.check import check_server
from glm_server.serving.client import Client, trust


def check(
    url: Annotated[str, typer.Argument(metavar="URL")] = "http://127.0.0.1:30000",
    api_key_file: options.ApiKeyFile = None,
    cacert: options.CaFile = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Accept any certificate.")] = False,
    retrieval_tokens: Annotated[
        int, typer.Option(min=1024, help="The length of the text to find a fact in.")
    ] = 32768,
    quick: Annotated[bool, typer.Option("--quick", help="Only the known answer.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Ask a running server for a known answer, a tool call, and a fact from far back."""
    key = find_key(api_key_file, KEY_VARIABLE, "api-key")
    client = Client.at(url, key, trust(cacert, insecure=insecure))
    findings = check_server(client, retrieval_tokens)
    raise typer.Exit(report(itertools.islice(findings, 1 if quick else None), as_json))
