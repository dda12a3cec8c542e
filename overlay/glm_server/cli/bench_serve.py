"""`glm-server bench serve`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from glm_server.api.keys import KEY_VARIABLE, find_key
from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import Model, servable
from glm_server.checkpoint.model import GgufModel
from glm_server.cli import options
from glm_server.hub.source import locate
from glm_server.serving.client import Client, RequestFailed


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
    try:
        name = client.request("/v1/models", timeout=30)["data"][0]["id"]
    except (RequestFailed, LookupError, TypeError) as error:
        raise Refusal(client.url, f"lists no model: {error}", "check the URL and the key") from None
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _tokenizer_folder(checked, Path(folder)) if checked else ""
        settings = {
            "backend": "vllm",  # plain /v1/completions, which both servers speak
            "base-url": client.url,
            "model": name,
            "tokenizer": tokenizer,
            "served-model-name": name,
            "dataset-name": "random-ids",
            "random-input-len": input_tokens,
            "random-output-len": output_tokens,
            "random-range-ratio": 1,
            "num-prompts": requests,
            "max-concurrency": concurrency,
            "output-file": os.devnull,
        }
        command = [sys.executable, "-P", "-m", "glm_server.bench.serve.sglang_client"]
        command += [str(turns), str(turn_tokens)]
        command += [f"--{flag}={value}" for flag, value in settings.items()]
        environment = os.environ | {"OPENAI_API_KEY": client.key or "none"}
        raise typer.Exit(subprocess.run([*command, *flags], env=environment).returncode)


def _tokenizer_folder(model: Model, scratch: Path) -> str:
    if not isinstance(model, GgufModel):
        return model.folder
    model.vocabulary.build_tokenizer().save(str(scratch / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (scratch / "tokenizer_config.json").write_text(json.dumps(described))
    return str(scratch)
