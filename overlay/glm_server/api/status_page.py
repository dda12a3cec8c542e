"""The page at /, and the figures that it asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from starlette.datastructures import QueryParams
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from glm_server.api.agents import AGENTS, Server
from glm_server.api.gate import CALLER, route_of
from glm_server.api.key_file import ADMIN, Key
from glm_server.api.usage import Ledger

_FOLDER = Path(__file__).with_name("page")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Describe = Callable[[], Awaitable[dict[str, Any]]]


class StatusPage:
    def __init__(self, app: ASGIApp, ledger: Ledger, describe: Describe, needs_key: bool) -> None:
        """`describe` gives the model, its split, and the engine's load."""
        self._app, self._ledger, self._describe, self._needs_key = app, ledger, describe, needs_key
        self._files = {f"GET /page/{file.name}": file for file in _FOLDER.iterdir()}
        self._files["GET /"] = _FOLDER / "index.html"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, app = route_of(scope) if scope["type"] == "http" else "", self._app
        if route in self._files:
            app = FileResponse(self._files[route], headers=_HEADERS)
        elif route.startswith("GET /page/"):
            app = Response(status_code=404)
        elif route == "GET /status":
            url = QueryParams(scope["query_string"]).get("url", "http://HOST:30000")
            app = JSONResponse(await self._status(scope[CALLER], url), headers=_HEADERS)
        await app(scope, receive, send)

    async def _status(self, caller: Key, url: str) -> dict[str, Any]:
        facts, totals = await self._describe(), self._ledger.totals
        server = Server(url, facts["model"], facts["context"], self._needs_key)
        names = sorted({*totals, caller.name}) if caller.role == ADMIN else [caller.name]
        return facts | {
            "version": 1,
            "caller": caller.name,
            "totals": sum(totals.values(), Counter()),
            "usage": {name: totals.get(name, {}) for name in names},
            "agents": {
                name: {"settings": write(server), "advice": advice}
                for name, (write, advice) in AGENTS.items()
            },
        }
