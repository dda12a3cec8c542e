"""`glm-server bench serve`."""

from __future__ import annotations

from typing import Annotated

import typer

from glm_server.api.keys import KEY_VARIABLE, find_key
from glm_server.base.errors import Refusal
from glm_server.bench.serve.run import RequestMix, run_benchmark
from glm_server.checkpoint.local import servable
from glm_server.cli import options
from glm_server.hub.source import locate
from glm_server.serving.client import Client


def bench_serve(
    url: Annotated[str, typer.Argument(metavar="URL")],
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Draw prompts from its whole vocabulary."),
    ] = None,
    flags: Annotated[list[str] | None, typer.Argument(metavar="[SGLANG FLAGS]")] = None,
    concurrency: Annotated[int, typer.Option(min=1)] = 1,
    requests: Annotated[int, typer.Option(min=1)] = 16,
    input_tokens: Annotated[int, typer.Option(min=1)] = 2048,
    output_tokens: Annotated[int, typer.Option(min=1)] = 256,
    turns: Annotated[
        int,
        typer.Option(
            min=1, help="Send each prompt this often, longer each time, to hit the cache."
        ),
    ] = 1,
    turn_tokens: Annotated[int, typer.Option(min=1, help="What each later turn adds.")] = 256,
    api_key_file: options.ApiKeyFile = None,
) -> None:
    """Run sglang's serving benchmark against URL: this server, or llama-server.

    Prompts are random tokens, new for every run. Flags not listed here go to that benchmark.
    """
    flags = flags or []
    if model and model.startswith("-"):  # a flag of that benchmark, where MODEL could stand
        flags, model = [model, *flags], None
    if not model and any(flag.startswith("--dataset-name") for flag in flags):
        raise Refusal("--dataset-name", "needs a tokenizer", "give MODEL after the URL")
    client = Client.at(url, find_key(api_key_file, KEY_VARIABLE, "api-key"))
    checked = servable(locate(model).read_headers()) if model else None
    mix = RequestMix(concurrency, requests, input_tokens, output_tokens, turns, turn_tokens)
    raise typer.Exit(run_benchmark(client, checked, mix, flags))
