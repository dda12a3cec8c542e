"""/metrics for an ordinary key: all that is about the server, and of the keys only its own."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from glm_server.api.gate import CALLER, route_of
from glm_server.api.key_file import ADMIN, METRICS


class OwnMetrics:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_asked = scope["type"] == "http" and route_of(scope) == "GET /metrics"
        if not is_asked or scope[CALLER].role in (ADMIN, METRICS):
            return await self._app(scope, receive, send)
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest  # see Ledger

        text = await asyncio.to_thread(generate_latest, _SeenBy(scope[CALLER].name))
        await Response(text, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)


@dataclass(frozen=True)
class _SeenBy:
    name: str

    def collect(self) -> Iterator[Any]:
        from prometheus_client.multiprocess import MultiProcessCollector

        for metric in MultiProcessCollector(None).collect():
            metric.samples = [
                it for it in metric.samples if it.labels.get("key", self.name) == self.name
            ]
            yield metric
