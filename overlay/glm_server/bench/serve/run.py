"""`bench serve`: runs sglang's benchmark client against a server, in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.checkpoint.model import Checkpoint
from glm_server.serving.client import Client, RequestFailed


@dataclass(frozen=True)
class RequestMix:
    concurrency: int
    requests: int
    input_tokens: int
    output_tokens: int
    turns: int
    turn_tokens: int


def run_benchmark(
    client: Client, model: Checkpoint | None, mix: RequestMix, flags: Sequence[str]
) -> int:
    """Returns the exit status. `model` supplies a tokenizer, and `flags` are sglang's."""
    try:
        name = client.request("/v1/models", timeout=30)["data"][0]["id"]
    except (RequestFailed, LookupError, TypeError) as error:
        raise Refusal(client.url, f"lists no model: {error}", "check the URL and the key") from None
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _tokenizer_folder(model, Path(folder)) if model else ""
        settings = {
            "backend": "vllm",  # plain /v1/completions, which both servers speak
            "base-url": client.url,
            "model": name,
            "tokenizer": tokenizer,
            "served-model-name": name,
            "dataset-name": "random-ids",
            "random-input-len": mix.input_tokens,
            "random-output-len": mix.output_tokens,
            "random-range-ratio": 1,
            "num-prompts": mix.requests,
            "max-concurrency": mix.concurrency,
            "output-file": os.devnull,
        }
        command = [sys.executable, "-P", "-m", "glm_server.bench.serve.sglang_client"]
        command += [str(mix.turns), str(mix.turn_tokens)]
        command += [f"--{flag}={value}" for flag, value in settings.items()]
        environment = os.environ | {"OPENAI_API_KEY": client.key or "none"}
        return subprocess.run([*command, *flags], env=environment).returncode


def _tokenizer_folder(model: Checkpoint, scratch: Path) -> str:
    model.vocabulary.build_tokenizer().save(str(scratch / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (scratch / "tokenizer_config.json").write_text(json.dumps(described))
    return str(scratch)
