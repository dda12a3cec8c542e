"""The first thing that a request meets: keys, the list of open routes, and the body's size."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glm_server.api.access import ANONYMOUS, Access
from glm_server.api.failures import Failure
from glm_server.api.key_file import ADMIN, METRICS
from glm_server.api.own_names import OwnNames

CALLER = "glm_server.caller"  # in the scope: the key that was sent
MAX_BODY_BYTES = 16 << 20  # a million tokens of text take about 5 MB
_PUBLIC = re.compile(r"GET /(health|page/[\w.]+|)")
INFERENCE = re.compile(
    r"POST /(generate|(v1/)?(de)?tokenize|v1/(chat/)?completions|v1/messages(/count_tokens)?)"
    r"|POST /v1/responses(/[\w-]+/cancel)?"
    r"|GET /(metrics|status|v1/models(/.+)?|v1/responses/[\w-]+)"
)
_TOO_LARGE = 413, f"The request body is past the limit of {MAX_BODY_BYTES:,} bytes."
_log = logging.getLogger(__name__)


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, names: OwnNames, is_stopping: Callable[[], bool]
    ) -> None:
        self._app, self._access, self._names, self._is_stopping = app, access, names, is_stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        scope[CALLER] = self._access.holder_of(_offered(Headers(scope=scope)))
        denial = self._denial(scope)
        if scope["type"] == "websocket":
            return await (
                send({"type": "websocket.close"}) if denial else self._app(scope, receive, send)
            )
        if denial is None:
            if scope["method"] == "GET":  # its body is never read, so a stranger's takes no memory
                return await self._app(scope, receive, send)
            if (body := await _read_body(receive)) is not None:
                return await self._app(scope, replaying(body, receive), send)
            denial = _TOO_LARGE
        failure = Failure(*denial)
        if INFERENCE.fullmatch(route_of(scope)):
            who = scope[CALLER] or "none", (scope.get("client") or "?")[0], failure.status
            _log.info("Refused: key=%s from=%s status=%d", *who)
        await JSONResponse(failure.body(), failure.status, failure.headers)(scope, receive, send)

    def _denial(self, scope: Scope) -> tuple[int, str] | None:
        route, caller = route_of(scope), scope[CALLER]
        if not _PUBLIC.fullmatch(route):
            if caller is None:
                return 401, "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            if caller.role == METRICS and route != "GET /metrics":
                return 403, "This key opens only /metrics."
            if caller.role != ADMIN and not INFERENCE.fullmatch(route):
                return 403, "Not an inference route. The others need the key of --admin-key-file."
        if self._is_stopping():
            return 503, "The server is stopping."
        if caller is ANONYMOUS and (objection := self._names.objection(Headers(scope=scope))):
            return 403, objection
        length = int(Headers(scope=scope).get("content-length", 0))
        return _TOO_LARGE if length > MAX_BODY_BYTES else None


def route_of(scope: Scope) -> str:
    return f"{scope.get('method', 'WEBSOCKET')} {scope['path']}"


def _offered(headers: Headers) -> tuple[str, str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""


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
