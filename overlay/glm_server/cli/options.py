"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Argument, Option

from glm_server.api.keys import KEY_VARIABLE
from glm_server.base.errors import Refusal
from glm_server.hub.names import hub_name
from glm_server.planning.geometry import PAGE
from glm_server.serving.settings import Settings

MODEL_HELP = (
    "A GGUF file or shard, a folder, or on Hugging Face a link, owner/repo or owner/repo:QUANT."
)
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
Words = Annotated[list[str] | None, Argument(metavar="[MODEL] [SGLANG FLAGS]", help=MODEL_HELP)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
_KEY_FILE = Option(readable=False, help="A file of API keys. Default: $GLM_SERVER_API_KEY.")
CaFile = Annotated[
    Path | None, Option("--cacert", help="Also trust this certificate, for a server with TLS.")
]
ApiKeyFile = Annotated[Path | None, _KEY_FILE]

# Each key is a field of `Settings`, which gives the option its type and its default.
_OPTIONS = {
    "host": Option(help="Beyond loopback, it needs an API key."),
    "port": Option(),
    "api_key_file": _KEY_FILE,
    "admin_key_file": Option(
        readable=False, help="Opens sglang's administrative routes to this key."
    ),
    "extra_key_file": Option(readable=False, help="More keys, beside those of --api-key-file."),
    "max_requests_per_key": Option(min=1, help="Open requests that a key may have; then 429."),
    "tls_cert": Option("--tls-cert", "--ssl-certfile", metavar="FILE", help="Serve HTTPS with it."),
    "tls_key": Option("--tls-key", "--ssl-keyfile", metavar="FILE", help="That certificate's key."),
    "cors_origin": Option(help="A web origin to allow; repeatable."),
    "allowed_host": Option(
        metavar="NAME", help="Another name that a server with no key answers to; repeatable."
    ),
    "device": Option(help="auto: the CPU if no GPU is visible."),
    "tp": Option(
        "--tp", "--tp-size", "--tensor-parallel-size", min=1, help="Cards that share each layer."
    ),
    "pp": Option("--pp", "--pp-size", "--pipeline-parallel-size", min=1, help="Pipeline stages."),
    "context": Option(
        "--context",
        "--context-length",
        metavar="TOKENS",
        help="Such as 128k. Default: the longest that fits.",
    ),
    "conversations": Option(
        min=1, max=1 << 20, help="How many conversations of --context the cache must hold."
    ),
    "cache_shards": Option(
        min=1, help="Cards that hold one cache between them. Default: the fewest that fit."
    ),
    "kv_cache_dtype": Option(help="auto (as --dtype) or fp8_e4m3."),
    "mtp": Option("--mtp", help="Draft tokens with the model's NextN block."),
    "ram_cache": Option(metavar="SIZE", help="A second cache tier in RAM, such as 256GiB."),
    "expert_ram": Option(metavar="SIZE", help="The most RAM that experts may take, such as 96GiB."),
    "expert_slots": Option(
        min=1, help="Experts in RAM that each layer keeps on the cards too. Default: all that fit."
    ),
    "hosts": Option(metavar="IP,IP", help="Spread over these hosts. The first one serves the API."),
    "cluster_interface": Option(
        help="With --hosts: the only interface that internal ports open on."
    ),
    "cluster_port": Option(min=1, max=65534, help="The hosts meet on this port and the next."),
    "dtype": Option(help="bfloat16; on a CPU, float32 for exact comparison."),
    "kernels": Option(help="auto: Triton on a GPU, torch on a CPU."),
    "index_sharing": Option(
        help="Layers that run an indexer: auto, none, or F (runs) or S (shares) for each."
    ),
    "chunked_prefill_size": Option(min=PAGE, help="Prompt tokens in one step."),
    "max_running_requests": Option(min=1, max=4096, help="Requests that run at once."),
    "start_timeout": Option(min=1, help="Seconds that a start may make no progress."),
    "stall_timeout": Option(min=1, help="Seconds without progress that count as frozen."),
    "drain_timeout": Option(min=0, help="Seconds that a stop leaves open requests."),
    "force": Option("--force", help="Start even if it does not fit."),
    "verbose": Option("--verbose", help="Show all of sglang's log during the start."),
}
IndexSharing = Annotated[str, _OPTIONS["index_sharing"]]
Command = Callable[..., None]


def model_and_flags(words: list[str] | None) -> tuple[str | None, tuple[str, ...]]:
    if words and not words[0].startswith("-"):
        model, *flags = words
        if not model.strip():
            raise Refusal("MODEL", "is empty", "name a model, or leave it out for the demo")
    else:
        model, flags = None, words or []
    for word in flags:
        if (flag := word.partition("=")[0]) in ("--api-key", "--admin-api-key"):
            remedy = f"use --api-key-file or --admin-key-file, or set {KEY_VARIABLE}"
            raise Refusal(flag, "would show the key to every user of this machine", remedy)
        looks_like_model = word.endswith(".gguf") or (":" in word and hub_name(word))
        if flag in ("--model", "--model-path") or (looks_like_model and not model):
            raise Refusal(word, "stands among sglang's flags", "give MODEL first, with no flag")
    return model, tuple(flags)


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Turns a command's `settings` parameter into the options `names`, or into all of them."""
    types, names = get_type_hints(Settings), names or tuple(_OPTIONS)
    shared = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=getattr(Settings, name),
            annotation=Annotated[types[name], _OPTIONS[name]],
        )
        for name in names
    ]

    def decorate(command: Command) -> Command:
        def run(**values: Any) -> None:
            command(settings=Settings(**{name: values.pop(name) for name in names}), **values)

        own = signature(command, eval_str=True).parameters.values()
        parameters = [it for each in own for it in (shared if each.name == "settings" else [each])]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate
