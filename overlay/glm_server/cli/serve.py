"""`glm-server serve`."""

from __future__ import annotations

import json
import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from glm_server.checkpoint.local import read_local, servable
from glm_server.cli import options
from glm_server.cli.pull import pull_remote
from glm_server.demo import DEMO_MODEL, GREETING
from glm_server.errors import Refusal
from glm_server.host.address import Address
from glm_server.host.admission import Machine
from glm_server.host.client import Client
from glm_server.host.launch import Launch
from glm_server.host.supervisor import Deadlines, Supervisor
from glm_server.host.toolchain import link_toolkit
from glm_server.hub.names import hub_name
from glm_server.hub.source import Remote, locate
from glm_server.patching.apply import set_patched
from glm_server.patching.pins import check_pins
from glm_server.planning.budget import Workload

_Words = Annotated[
    list[str] | None, typer.Argument(metavar="[MODEL] [SGLANG FLAGS]", help=options.MODEL_HELP)
]


def serve(
    words: _Words = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: int = 30000,
    device: options.Device = "auto",
    tp: options.Tp = None,
    pp: options.Pp = None,
    context: options.Context = None,
    kv_cache_dtype: options.CacheDtype = "auto",
    dtype: options.Dtype = "bfloat16",
    kernels: options.Kernels = "auto",
    index_sharing: options.IndexSharing = "auto",
    chunked_prefill_size: options.PrefillChunk = Workload.prefill_chunk,
    max_running_requests: options.Requests = Workload.requests,
    force: Annotated[bool, Option("--force", help="Start even if it does not fit.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would run.")] = False,
) -> None:
    """Serve MODEL, or the built-in demo. Flags not listed here go to sglang."""
    model, sglang_flags = _split(words or [])
    source = locate(model or str(DEMO_MODEL))
    checked = servable(source.read_headers(), index_sharing)
    machine = Machine.detect(device)
    load = options.workload(
        on_cpu=not machine.gpus,
        tp=tp,
        pp=pp,
        context=context,
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        kernels=kernels,
        prefill_chunk=chunked_prefill_size,
        requests=max_running_requests,
    )
    address = Address.resolve(host, port)
    check_pins()
    if not dry_run:
        address.check_free()
    plan = machine.admit(checked, load, force=force)
    if isinstance(source, Remote) and not dry_run:
        plan = replace(plan, model=servable(read_local(pull_remote(source)), index_sharing))
    launch = Launch(plan, address, kernels, index_sharing, sglang_flags)
    if dry_run:
        _print_command(launch)
        return

    name = Path(plan.model.files[0]).name if model else "the demo, a tiny model that recites"
    _say(f"Starting {name} on {machine}: --tp {plan.tp} --pp {plan.pp} --context {launch.context}")
    set_patched(True)
    if machine.gpus:
        link_toolkit()
    serving = f"Serving {name} at http://{address}"
    supervisor = Supervisor(
        Client(address.local_url), Deadlines(), serving, lambda: _announce(serving, address)
    )
    with tempfile.TemporaryDirectory(prefix="glm-server-") as folder:
        scratch = Path(folder)
        raise typer.Exit(supervisor.run(launch.command(), launch.environment(scratch), scratch))


def _split(words: list[str]) -> tuple[str | None, tuple[str, ...]]:
    if words and not words[0].startswith("-"):
        model, *flags = words
        if not model.strip():
            raise Refusal("MODEL", "is empty", "name a model, or leave it out for the demo")
    else:
        model, flags = None, words
    for word in flags:
        looks_like_model = word.endswith(".gguf") or (":" in word and hub_name(word))
        if word.partition("=")[0] in ("--model", "--model-path") or (
            looks_like_model and not model
        ):
            raise Refusal(word, "stands among sglang's flags", "give MODEL first, with no flag")
    return model, tuple(flags)


def _say(text: str) -> None:
    print(f"glm-server: {text}", file=sys.stderr, flush=True)


def _print_command(launch: Launch) -> None:
    for name, value in launch.environment(Path(tempfile.gettempdir()) / "glm-server-XXXX").items():
        print(f"{name}={shlex.quote(value)} \\")
    print(shlex.join(launch.command()).replace(" --", " \\\n  --"))


def _announce(serving: str, address: Address) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": GREETING}]})
    url = f"{address.local_url}/v1/chat/completions"
    curl = shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body])
    print(f"\n{serving}. Try:\n  {curl}\n", flush=True)
