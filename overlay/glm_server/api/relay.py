"""Between the gate and sglang: repairs each request, and sees its reply through to an end."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from glm_server.api.exchange import Exchange, current
from glm_server.api.failures import Failure
from glm_server.api.gate import INFERENCE, replaying
from glm_server.api.repair.body import Repaired, repaired
from glm_server.api.sender import Sender

KEEP_ALIVE_SECONDS = 5
_LARGE_BYTES, _LARGE_AT_ONCE = 1 << 20, 2
_CUT = Failure(503, "The server stopped before this reply was finished.")
_open: dict[asyncio.Event, Exchange] = {}  # by the event that cuts it


def open_exchanges() -> list[Exchange]:
    return list(_open.values())


def cut_replies() -> None:
    """Ends every open reply with an error, because the server is about to go."""
    for cut in _open:
        cut.set()


class Relay:
    def __init__(self, app: ASGIApp, context: Callable[[], int]) -> None:
        self._app, self._context = app, context
        self._room = asyncio.Semaphore(_LARGE_AT_ONCE)  # bounds the memory and threads they take

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not INFERENCE.fullmatch(f"POST {scope['path']}"):
            return await self._app(scope, receive, send)
        if (whole := await receive())["type"] != "http.request":  # as the gate hands it on
            return
        exchange = Exchange(scope["path"], Repaired(whole["body"]))
        sender, cut = Sender(exchange, send), asyncio.Event()
        token = current.set(exchange)
        _open[cut] = exchange
        serving = asyncio.create_task(self._serve(exchange, scope, receive, sender))
        helpers = (
            asyncio.create_task(cut.wait()),
            asyncio.create_task(_keep_alive(exchange, sender)),
        )
        try:
            await asyncio.wait([serving, helpers[0]], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
            else:
                await sender.fail(_CUT)
        except Exception:
            await sender.fail(
                Failure(500, "Internal server error. The server's log has the cause.")
            )
            raise
        finally:
            del _open[cut]
            current.reset(token)
            for task in serving, *helpers:
                task.cancel()

    async def _serve(
        self, exchange: Exchange, scope: Scope, receive: Receive, sender: Sender
    ) -> None:
        body = exchange.request.body
        async with self._room if len(body) > _LARGE_BYTES else contextlib.nullcontext():
            try:
                exchange.request = await asyncio.to_thread(
                    repaired, exchange.path, body, self._context()
                )
            except (ValueError, RecursionError) as error:
                return await sender.fail(Failure.saying(400, error))
            whole = {"type": "http.request", "body": exchange.request.body}
            answering = asyncio.ensure_future(self._app(scope, replaying(whole, receive), sender))
            answering.add_done_callback(lambda _: exchange.submitted.set())
            try:
                await exchange.submitted.wait()
            except asyncio.CancelledError:
                answering.cancel()
                raise
        await answering


async def _keep_alive(exchange: Exchange, sender: Sender) -> None:
    """A proxy cuts a stream that is silent, as one is in the queue or during a long prefill."""
    await exchange.submitted.wait()
    sender.last_sent = time.monotonic()
    while exchange.request.is_streamed and not sender.has_ended:
        if (left := sender.last_sent + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        else:
            await sender.keep_alive()
