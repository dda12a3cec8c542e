"""Changes to sglang's scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.utils import is_health_check_generate_req


def report_prefill(
    stock: Callable[..., None], reporter: Any, batch: Any, *args: Any, **options: Any
) -> None:
    """An idle server is probed all day, and that belongs in neither the log nor the metrics."""
    if batch is None or not all(map(is_health_check_generate_req, batch.reqs)):
        stock(reporter, batch, *args, **options)
