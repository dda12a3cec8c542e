"""What a huge request, or a crowd of idle connections, costs everyone else."""

from __future__ import annotations

import asyncio
import contextlib
import json
import random
import socket
import time
from collections.abc import Awaitable
from dataclasses import dataclass

import httpx
import psutil

from glm_server.api.connections import raise_descriptor_limit

LARGE_BYTES, IDLE_CONNECTIONS = 15_000_000, 2000
MOST_SECONDS, MOST_MEGABYTES = 2, 1000
_SMALL = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}
# A prompt that long is refused, and a count is not.
_LARGE_ROUTES = {"/v1/chat/completions": 400, "/v1/messages": 400, "/v1/messages/count_tokens": 200}


@dataclass(frozen=True)
class Harm:
    cause: str
    seconds: float  # that the slowest small request took meanwhile
    megabytes: float  # that the server's processes grew by, at their peak

    @property
    def is_within_targets(self) -> bool:
        return self.seconds < MOST_SECONDS and self.megabytes < MOST_MEGABYTES


async def _harm(
    cause: str, work: Awaitable[object], client: httpx.AsyncClient, processes: list[psutil.Process]
) -> Harm:
    def megabytes() -> float:
        return sum(process.memory_info().rss for process in processes) / 1e6

    async def watch_memory() -> float:
        before = peak = megabytes()
        while not task.done():
            await asyncio.sleep(0.02)
            peak = max(peak, megabytes())
        return peak - before

    task, growth, slowest = asyncio.ensure_future(work), asyncio.create_task(watch_memory()), 0.0
    while not task.done():
        start = time.monotonic()
        (await client.post("/v1/chat/completions", json=_SMALL)).raise_for_status()
        slowest = max(slowest, time.monotonic() - start)
    await task
    return Harm(cause, slowest, await growth)


async def _send(client: httpx.AsyncClient, route: str, body: str) -> None:
    reply = await client.post(route, content=body, headers={"content-type": "application/json"})
    if reply.status_code != _LARGE_ROUTES[route]:
        raise RuntimeError(f"{route} answered {reply.status_code}: {reply.text[:200]}")


def _sit_idle(host: str, port: int) -> None:
    with contextlib.ExitStack() as held:
        for _ in range(IDLE_CONNECTIONS):
            held.enter_context(socket.create_connection((host, port)))
        time.sleep(2)


async def measure_harms(client: httpx.AsyncClient, processes: list[psutil.Process]) -> list[Harm]:
    text = "".join(random.Random(0).choices("etaoinshr  ", k=LARGE_BYTES))
    body = json.dumps(_SMALL | {"model": "glm-5", "messages": [{"role": "user", "content": text}]})
    harms = [
        await _harm(f"15 MB to {route}", _send(client, route, body), client, processes)
        for route in _LARGE_ROUTES
    ]
    raise_descriptor_limit()
    idling = asyncio.to_thread(_sit_idle, client.base_url.host, client.base_url.port or 80)
    return [*harms, await _harm(f"{IDLE_CONNECTIONS} idle connections", idling, client, processes)]
