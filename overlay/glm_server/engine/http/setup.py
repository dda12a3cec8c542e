"""Puts the gate, the limits and the chat rules into sglang's HTTP server."""

from __future__ import annotations

import asyncio
import ipaddress
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import HTTPException
from sglang.srt.entrypoints import http_server
from sglang.srt.environ import envs
from starlette.middleware.cors import CORSMiddleware

from glm_server.access import Access
from glm_server.engine.http import chat, limits
from glm_server.engine.http.gate import Gate
from glm_server.engine.registration import wrap
from glm_server.errors import Refusal, refuse_if_any

_SRT = "sglang.srt"
_CHAT = f"{_SRT}.entrypoints.openai.serving_chat.OpenAIServingChat"
_DETOKENIZE = f"{_SRT}.entrypoints.openai.serving_tokenize.OpenAIServingDetokenize"


def protect(server_args: Any, access: Access) -> None:
    _refuse_ways_around(server_args, access)
    app = http_server.app
    app.user_middleware[:] = [
        entry for entry in app.user_middleware if entry.cls is not CORSMiddleware
    ]
    app.add_middleware(Gate, access=access, is_stopping=lambda: bool(_manager().gracefully_exit))
    if access.cors_origins:  # outside the gate, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    wrap(
        {
            f"{_SRT}.managers.io_struct.GenerateReqInput.normalize_batch_and_arguments": _expand,
            f"{_SRT}.managers.tokenizer_manager.TokenizerManager._validate_one_request": _validate,
            f"{_SRT}.entrypoints.http_server._freeze_gc_after_server_warmup": _freeze_gc,
            "fastapi.dependencies.utils.request_body_to_args": _parse_body,
            f"{_DETOKENIZE}._convert_to_internal_request": _detokenize,
            f"{_CHAT}._process_messages": chat.prepare,
            f"{_CHAT}.apply_reasoning_enabled": chat.switch_thinking,
        }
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
    return http_server.get_global_state().tokenizer_manager


async def _parse_body(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """sglang's validators take some fields' types for granted, and would answer 500."""
    try:
        return await stock(*args, **options)
    except (AttributeError, TypeError, LookupError) as error:
        raise HTTPException(400, f"a field of the request has the wrong type: {error}") from None


def _expand(stock: Callable[[Any], None], request: Any) -> None:
    request.is_single = True  # sglang's clean-up reads this, even after a refusal
    try:
        limits.check_before_expansion(request)
        stock(request)
        if not request.is_single:  # a list of the wrong length fails here, not halfway through
            for index in range(request.batch_size):
                request[index]
    except (TypeError, IndexError, AssertionError) as error:
        raise ValueError(f"the request's fields do not fit together: {error}") from None


def _validate(stock: Callable[..., None], manager: Any, request: Any, ids: Sequence[int]) -> None:
    if hasattr(request, "return_logprob"):  # stock refuses the other kind, embedding requests
        limits.check_sequence(request, ids, manager.model_config.vocab_size)
    stock(manager, request, ids)


def _detokenize(stock: Callable[..., Any], serving: Any, request: Any, *rest: Any) -> Any:
    is_batch = request.tokens and isinstance(request.tokens[0], list)
    for ids in request.tokens if is_batch else [request.tokens]:
        limits.check_ids(ids, serving.tokenizer_manager.model_config.vocab_size)
    return stock(serving, request, *rest)


def _freeze_gc(_stock: Callable[[Any], None], _server_args: Any) -> None:
    """Stock asks for this over HTTP, by a route that the gate closes."""

    def freeze() -> None:
        while _manager().event_loop is None:  # until the supervisor's first request
            time.sleep(0.1)
        asyncio.run_coroutine_threadsafe(_manager().freeze_gc(), _manager().event_loop).result()

    # A failing start joins the caller's thread, and that request would never come.
    threading.Thread(target=freeze, daemon=True).start()
