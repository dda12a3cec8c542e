"""Sends one reply: with its true status if it can, and with an error event if that is too late."""

from __future__ import annotations

import json
import time
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Message, Send

from glm_server.api.exchange import Exchange
from glm_server.api.failures import Failure, Protocol, sse

_STREAM_START: Message = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
    ],
}


class Sender:
    """Holds the start of sglang's reply back until the engine has output, or `keep_alive` comes."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange, self._protocol, self._send = exchange, exchange.protocol, send
        self._start: Message | None = None
        self._held = b""
        self._is_stream = self._has_begun = self.has_ended = False
        self._response: dict[str, Any] = {}  # of the Responses API
        self._events = 0
        self.last_sent = time.monotonic()

    async def __call__(self, message: Message) -> None:
        if self.has_ended:
            return
        if message["type"] == "http.response.start":
            self._start = message
            self._is_stream = b"event-stream" in dict(message["headers"]).get(b"content-type", b"")
            return
        self._held += message.get("body", b"")
        is_last, failure = not message.get("more_body"), self._exchange.failure
        if self._is_stream and failure:
            await self.fail(failure)
        elif self._is_stream and (self._has_begun or self._exchange.has_output or is_last):
            await self._stream(is_last=is_last)
        elif not self._is_stream and is_last:
            await self._whole()

    async def keep_alive(self) -> None:
        is_anthropic = self._protocol is Protocol.MESSAGES
        self._held += sse({"type": "ping"}) if is_anthropic else b": keep-alive\n\n"
        await self._stream(is_last=False)

    async def fail(self, failure: Failure) -> None:
        if self.has_ended:
            return
        if self._has_begun:
            self._held = failure.event(self._protocol, self._response, self._events)
            await self._stream(is_last=True)
        else:
            reply = JSONResponse(failure.body(self._protocol), failure.status, failure.headers)
            await self._send_whole(failure.status, reply.raw_headers, bytes(reply.body))

    async def _whole(self) -> None:
        assert self._start
        status, body = self._start["status"], self._held
        if status >= 400 or self._exchange.failure:
            return await self.fail(self._exchange.failure or Failure.saying(status, _message(body)))
        if self._protocol is Protocol.MESSAGES and (stop := self._exchange.anthropic_stop()):
            body = json.dumps(json.loads(body) | stop).encode()
        headers = [each for each in self._start["headers"] if each[0] != b"content-length"]
        await self._send_whole(status, [*headers, (b"content-length", b"%d" % len(body))], body)

    async def _send_whole(self, status: int, headers: list[Any], body: bytes) -> None:
        self.has_ended = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def _stream(self, *, is_last: bool) -> None:
        body, self._held, self.has_ended = self._amended(self._held), b"", is_last
        self.last_sent = time.monotonic()
        if not self._has_begun:
            self._has_begun = True
            await self._send(self._start if self._start and self._is_stream else _STREAM_START)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    def _amended(self, events: bytes) -> bytes:
        if self._protocol is Protocol.RESPONSES:
            if events.startswith(b"event: response.created"):
                self._response = _data(events)["response"]
            self._events += events.count(b"\ndata: ")
        elif events.startswith(b"event: message_delta") and (
            stop := self._exchange.anthropic_stop()
        ):
            event = _data(events)
            return sse(event | {"delta": event["delta"] | stop})
        return events


def _data(events: bytes) -> Any:
    return json.loads(events.split(b"\n")[1].removeprefix(b"data: "))


def _message(body: bytes) -> object:
    try:
        reply = json.loads(body)
        error = reply.get("error") or reply
        return error.get("message") or error.get("detail") or error
    except (ValueError, AttributeError):
        return body.decode(errors="replace")
