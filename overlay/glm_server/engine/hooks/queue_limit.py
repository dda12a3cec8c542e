"""When the scheduler's queue counts as full."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def count_free_places(original: Callable[..., bool], scheduler: Any, request: Any) -> bool:
    """A burst is queued whole, so sglang would refuse part of it even with room to run it."""
    free = scheduler.max_running_requests - len(scheduler.running_batch.reqs)
    limit = scheduler.max_queued_requests
    has_room = limit is None or len(scheduler.waiting_queue) < limit + free
    return not has_room and original(scheduler, request)
