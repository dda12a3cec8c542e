"""Puts the gate into sglang's HTTP server."""

from __future__ import annotations

import asyncio
import ipaddress
import threading
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from starlette.middleware.cors import CORSMiddleware

from glm_server.api.access import Access
from glm_server.api.gate import Gate
from glm_server.base.errors import Refusal, refuse_if_any
from glm_server.serving.settings import handed_over


def protect(server_args: Any, access: Access) -> None:
    from sglang.srt.entrypoints.http_server import app  # which a worker never needs

    _refuse_ways_around(server_args, access)
    app.user_middleware[:] = [
        entry for entry in app.user_middleware if entry.cls is not CORSMiddleware
    ]
    app.add_middleware(Gate, access=access, is_stopping=lambda: bool(_manager().gracefully_exit))
    # Outside the gate, since a browser's preflight carries no key.
    if origins := handed_over().cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["*"],
            allow_headers=["*"],
        )


def _refuse_ways_around(args: Any, access: Access) -> None:
    """sglang takes abbreviated flags and a config file, so its parsed arguments are what counts."""
    reasons = []
    if args.api_key or args.admin_api_key:
        remedy = "use --api-key-file and --admin-key-file"
        reasons.append(Refusal("sglang's key options", "show the key in its log", remedy))
    if not access.key and not ipaddress.ip_address(args.host).is_loopback:
        reasons.append(Refusal(f"--host {args.host}", "needs an API key", "give --api-key-file"))
    if args.ssl_certfile:
        reasons.append(Refusal("--ssl-certfile", "is not supported", "end TLS in a reverse proxy"))
    others = ("grpc_port", "grpc_mode", "smg_grpc_mode", "use_ray", "encoder_only")
    used = [f"--{name.replace('_', '-')}" for name in others if getattr(args, name)]
    for option in used + ["SGLANG_RUST_SERVER"] * bool(envs.SGLANG_RUST_SERVER.get()):
        reasons.append(Refusal(option, "would serve without our keys and limits", "leave it out"))
    refuse_if_any(reasons)


def _manager() -> Any:
    from sglang.srt.entrypoints.http_server import get_global_state

    return get_global_state().tokenizer_manager


def freeze_gc(_stock: Callable[[Any], None], _server_args: Any) -> None:
    """Stock asks for this over HTTP, by a route that the gate closes."""

    def freeze() -> None:
        while _manager().event_loop is None:  # until the supervisor's first request
            time.sleep(0.1)
        asyncio.run_coroutine_threadsafe(_manager().freeze_gc(), _manager().event_loop).result()

    # A failing start joins the caller's thread, and that request would never come.
    threading.Thread(target=freeze, daemon=True).start()
