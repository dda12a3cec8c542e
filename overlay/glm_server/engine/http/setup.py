"""Puts the gate and the relay into sglang's HTTP server, and ties them to its life."""

from __future__ import annotations

import asyncio
import ipaddress
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs
from starlette.middleware.cors import CORSMiddleware

from glm_server.api.access import Access
from glm_server.api.connections import Connection
from glm_server.api.gate import Gate
from glm_server.api.meter import Meter
from glm_server.api.own_metrics import OwnMetrics
from glm_server.api.own_names import OwnNames
from glm_server.api.prompt import encoder_of
from glm_server.api.relay import Relay, cut_replies
from glm_server.api.status_page import StatusPage
from glm_server.api.tls import Renewal
from glm_server.api.usage import Ledger
from glm_server.base.errors import Refusal, refuse_if_any
from glm_server.base.status import CUT_REPLIES_SIGNAL
from glm_server.engine.hooks.notices import drop_false_alarms
from glm_server.engine.http.health import count_only_progress
from glm_server.engine.http.state import describe
from glm_server.planning.geometry import SPARE_TOKENS
from glm_server.serving.settings import engine_settings

_reloads: list[Callable[[], None]] = []  # of the files that may change while it serves


def protect(server_args: Any, access: Access) -> None:
    from sglang.srt.entrypoints.http_server import app  # which a worker never needs

    _refuse_ways_around(server_args, access)
    drop_false_alarms()
    app.user_middleware[:] = [
        entry for entry in app.user_middleware if entry.cls is not CORSMiddleware
    ]
    app.add_middleware(Relay, context=lambda: int(_manager().context_len))
    ledger, settings = Ledger(), engine_settings()
    most_open = settings.max_requests_per_key
    app.add_middleware(Meter, ledger=ledger, most_open=most_open, exempt=access.probe)
    app.add_middleware(StatusPage, ledger=ledger, describe=_describe, needs_key=access.needs_key)
    _reloads.append(access.reload)
    app.add_middleware(OwnMetrics)
    names = OwnNames(settings.host, settings.allowed_host or (), settings.cors_origin or ())
    app.add_middleware(
        Gate, access=access, names=names, is_stopping=lambda: bool(_manager().gracefully_exit)
    )
    # Outside the gate, since a browser's preflight carries no key.
    if origins := settings.cors_origin:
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
    if not access.needs_key and not ipaddress.ip_address(args.host).is_loopback:
        reasons.append(Refusal(f"--host {args.host}", "needs an API key", "give --api-key-file"))
    if args.ssl_certfile and not engine_settings().tls_cert:
        reasons.append(Refusal("sglang's TLS options", "are not checked", "use --tls-cert"))
    others = ("grpc_port", "grpc_mode", "smg_grpc_mode", "use_ray", "encoder_only")
    used = [f"--{name.replace('_', '-')}" for name in others if getattr(args, name)]
    for option in used + ["SGLANG_RUST_SERVER"] * bool(envs.SGLANG_RUST_SERVER.get()):
        reasons.append(Refusal(option, "would serve without our keys and limits", "leave it out"))
    refuse_if_any(reasons)


def _manager() -> Any:
    from sglang.srt.entrypoints.http_server import get_global_state

    return get_global_state().tokenizer_manager


async def _describe() -> dict[str, Any]:
    return await describe(_manager())


def use_our_connections(original: Callable[[Any], None], config: Any) -> None:
    config.http = Connection
    original(config)
    if config.ssl:
        _reloads.append(
            Renewal(config.ssl, Path(config.ssl_certfile), Path(config.ssl_keyfile)).reload
        )


def adopt_engine(original: Callable[[Any], None], state: Any) -> None:
    """The workers have started, and have said how large their pool is."""
    manager, pool = state.tokenizer_manager, state.scheduler_info["max_total_num_tokens"]
    # A flag, or memory in use, can make it smaller than planned. sglang would take a prompt
    # that it can never schedule, and everyone would wait behind it.
    context = min(manager.context_len, pool - SPARE_TOKENS)
    manager.context_len = manager.model_config.context_len = context
    count_only_progress(manager)
    original(state)


def schedulers_to_wait_for(original: Callable[[], list[Any]]) -> list[Any]:
    """At a stop, once all replies are out. A pipeline's loop ignores the request to end."""
    return original() if _manager().server_args.pp_size == 1 else []


def once_serving(_stock: Callable[[Any], None], _server_args: Any) -> None:
    """sglang only freezes the garbage collector, over HTTP, by a route that the gate closes."""
    # A failing start joins the caller's thread, and no request would ever come.
    threading.Thread(target=_accompany, args=(_manager(),), daemon=True).start()


def _accompany(manager: Any) -> None:
    encoder_of(manager.tokenizer)  # seconds, for a real vocabulary
    while (loop := manager.event_loop) is None:  # until the supervisor's first request
        time.sleep(0.1)
    loop.call_soon_threadsafe(loop.add_signal_handler, CUT_REPLIES_SIGNAL, cut_replies)
    asyncio.run_coroutine_threadsafe(manager.freeze_gc(), loop).result()
    while True:
        time.sleep(0.5)
        for reload in _reloads:
            reload()


def cut_replies_first(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """A worker has died, and sglang kills this process at once."""
    cut_replies()
    asyncio.get_running_loop().call_later(0.3, partial(original, *args, **options))
