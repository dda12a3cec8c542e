"""Between the gate and the relay: counts each key's requests, and holds it to its share."""

from __future__ import annotations

from collections import Counter

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from glm_server.api.failures import Failure, Protocol
from glm_server.api.gate import CALLER
from glm_server.api.key_file import Key
from glm_server.api.usage import Ledger, Tally, current_tally

_GENERATING = (
    "/generate",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
)
_CLIENT_LEFT = 499  # as nginx has it


class Meter:
    def __init__(self, app: ASGIApp, ledger: Ledger, most_open: int | None, exempt: Key) -> None:
        self._app, self._ledger, self._most_open, self._exempt = app, ledger, most_open, exempt
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_metered = scope.get("method") == "POST" and scope["path"] in _GENERATING
        if not is_metered or scope[CALLER] is self._exempt:
            return await self._app(scope, receive, send)
        name, status, is_open = scope[CALLER].name, _CLIENT_LEFT, True
        tally, app = Tally(self._ledger, name), self._app
        if self._most_open and self._open[name] >= self._most_open:
            failure = Failure(
                429, f"This key has {self._most_open} requests open, which is its limit."
            )
            app = JSONResponse(failure.body(Protocol.of(scope["path"])), 429, failure.headers)
        self._open[name] += 1

        def close() -> None:
            nonlocal is_open
            if is_open:
                is_open = False
                self._open[name] -= 1
                tally.finish(scope["path"], status)

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):  # sglang lingers after a stream's end
                close()
            await send(message)

        async def listen() -> Message:
            if (message := await receive())["type"] == "http.disconnect":
                close()
            return message

        token = current_tally.set(tally)
        try:
            await app(scope, listen, watch)
        finally:
            current_tally.reset(token)
            close()
