"""`glm-server serve`."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from glm_server.checkpoint.local import read_local, servable
from glm_server.checkpoint.model import GgufModel
from glm_server.demo import DEMO_MODEL, GREETING
from glm_server.errors import Refusal
from glm_server.host.address import Address
from glm_server.host.client import Client
from glm_server.host.gpus import visible_gpus
from glm_server.host.launch import Launch
from glm_server.host.supervisor import Deadlines, Supervisor
from glm_server.host.toolchain import link_toolkit
from glm_server.patching.apply import set_patched
from glm_server.planning.placement import check_split


def serve(
    words: Annotated[list[str] | None, typer.Argument(metavar="[MODEL] [SGLANG FLAGS]")] = None,
    host: str = "127.0.0.1",
    port: int = 30000,
    device: Literal["auto", "cuda", "cpu"] = "auto",
    tp: Annotated[int, typer.Option(min=1)] = 1,
    dtype: Literal["bfloat16", "float32"] = "bfloat16",
    context: int | None = None,
    kv_cache_dtype: str = "auto",
    kernels: Literal["auto", "triton", "torch"] = "auto",
    index_sharing: str = "auto",
) -> None:
    """Serve MODEL, or the built-in demo. Unknown flags go to sglang."""
    extra = list(words or [])
    path = Path(extra.pop(0)) if extra and not extra[0].startswith("-") else DEMO_MODEL
    if path is DEMO_MODEL and any(word.endswith(".gguf") for word in extra):
        raise Refusal("serve", "a model follows sglang's flags", "give MODEL first")
    model = servable(read_local(path), index_sharing)
    if isinstance(model, GgufModel):
        check_split(model, tp)
    address = Address.resolve(host, port)
    address.check_free()
    gpus = [] if device == "cpu" else visible_gpus()
    if device == "cuda" and not gpus:
        raise Refusal("--device cuda", "no NVIDIA GPU is visible", "check the driver")
    if device == "auto" and not gpus:
        print("No NVIDIA GPU is visible; running on the CPU.", file=sys.stderr)
    launch = Launch(
        model,
        address,
        "cuda" if gpus else "cpu",
        tp,
        dtype,
        context,
        kv_cache_dtype,
        kernels,
        index_sharing,
        tuple(extra),
    )
    set_patched(True)
    if gpus:
        link_toolkit()

    def on_ready() -> None:
        body = json.dumps({"messages": [{"role": "user", "content": GREETING}]})
        print(
            f"Ready. Try:\n  curl {address.local_url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'",
            flush=True,
        )

    supervisor = Supervisor(
        Client(address.local_url), Deadlines(), f"Serving at {address}", on_ready
    )
    with tempfile.TemporaryDirectory(prefix="glm-server-") as scratch:
        raise typer.Exit(
            supervisor.run(launch.command(), launch.environment(Path(scratch)), Path(scratch))
        )
