"""The first thing that a request meets: keys, the list of open routes, and the body's size."""

from __future__ import annotations

import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glm_server.api.access import Access
from glm_server.api.failures import Failure

MAX_BODY_BYTES = 16 << 20  # a million tokens of text take about 5 MB
_PUBLIC = re.compile(r"GET /health")
INFERENCE = re.compile(
    r"POST /(generate|(v1/)?(de)?tokenize|v1/(chat/)?completions|v1/messages(/count_tokens)?)"
    r"|POST /v1/responses(/[\w-]+/cancel)?"
    r"|GET /(metrics|v1/models(/.+)?|v1/responses/[\w-]+)"
)
_TOO_LARGE = 413, f"The request body is past the limit of {MAX_BODY_BYTES:,} bytes."


class Gate:
    def __init__(self, app: ASGIApp, access: Access, is_stopping: Callable[[], bool]) -> None:
        self._app, self._access, self._is_stopping = app, access, is_stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        denial = self._denial(scope)
        if scope["type"] == "websocket":
            return await (
                send({"type": "websocket.close"}) if denial else self._app(scope, receive, send)
            )
        if denial is None:
            if (body := await _read_body(receive)) is not None:
                return await self._app(scope, replaying(body, receive), send)
            denial = _TOO_LARGE
        failure = Failure(*denial)
        await JSONResponse(failure.body(), failure.status, failure.headers)(scope, receive, send)

    def _denial(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        route = f"{scope.get('method', 'WEBSOCKET')} {scope['path']}"
        if not (_PUBLIC.fullmatch(route) or _carries(headers, self._access.admin_key)):
            if self._access.key and not _carries(headers, self._access.key):
                return 401, "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            if not INFERENCE.fullmatch(route):
                return 403, "Not an inference route. The others need the key of --admin-key-file."
        if self._is_stopping():
            return 503, "The server is stopping."
        return _TOO_LARGE if int(headers.get("content-length", 0)) > MAX_BODY_BYTES else None


def _carries(headers: Headers, key: str | None) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    return bool(key) and any(
        hmac.compare_digest(o.strip().encode(), str(key).encode()) for o in offered
    )


async def _read_body(receive: Receive) -> Message | None:
    """The whole body as one message, or None past the limit: a chunked one states no length."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            return None
        if not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}
    return message  # the client has gone


def replaying(first: Message, receive: Receive) -> Receive:
    pending = [first]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay
