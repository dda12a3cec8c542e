"""When the engine last advanced, which is what sglang's /health waits for."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from glm_server.base import heartbeat

_last_output = 0.0


async def note_output(original: Callable[..., Awaitable[None]], *args: Any) -> None:
    global _last_output
    _last_output = time.time()
    await original(*args)


def last_progress() -> float:
    """A long step counts too, unless an earlier output has not come through the detokenizer."""
    if heartbeat.last(heartbeat.SENT) > _last_output:
        return _last_output
    return max(_last_output, heartbeat.last(heartbeat.WORKING))


def count_only_progress(manager: Any) -> None:
    """sglang counts any message, and a stuck engine still answers probes and aborts."""
    del manager.last_receive_tstamp  # fails if sglang has renamed it
    type(manager).last_receive_tstamp = property(lambda _: last_progress(), lambda *_: None)
