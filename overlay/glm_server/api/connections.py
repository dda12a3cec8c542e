"""Keeps idle connections from using up the server's file descriptors."""

from __future__ import annotations

import asyncio
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS, SENDING_SECONDS = 20, 120
MOST_CONNECTIONS, _KEPT_FOR_FILES = 4096, 256


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_535)), hard))


class Connection(H11Protocol):
    """uvicorn times a connection out only between requests, and never limits those with none."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard = self._waiting_since = time.monotonic()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _KEPT_FOR_FILES
        if len(self.connections) > min(room, MOST_CONNECTIONS):
            waiting = (
                it for it in self.connections if isinstance(it, Connection) and it._is_waiting
            )
            oldest = min(waiting, key=lambda it: it._heard)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._heard = self._waiting_since = time.monotonic()
        super().on_response_complete()

    @property
    def _is_waiting(self) -> bool:
        """For a request, or for the rest of one."""
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def _close_if_idle(self) -> None:
        deadline = min(self._heard + IDLE_SECONDS, self._waiting_since + SENDING_SECONDS)
        if self._is_waiting and time.monotonic() >= deadline - 0.1:
            self.transport.close()
        else:
            left = deadline - time.monotonic() if self._is_waiting else IDLE_SECONDS
            self._timer = self.loop.call_later(left, self._close_if_idle)
