"""What the scheduler reports about its work: to the log, the metrics and the heartbeat."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import BatchTokenIDOutput
from sglang.srt.managers.utils import is_health_check_generate_req

from glm_server.base import heartbeat


def report_prefill(
    original: Callable[..., None], reporter: Any, batch: Any, *args: Any, **options: Any
) -> None:
    """Keeps health probes, which an idle server gets all day, out of the log and the metrics."""
    if batch is None or not all(map(is_health_check_generate_req, batch.reqs)):
        original(reporter, batch, *args, **options)


def note_output(
    original: Callable[..., None], sender: Any, output: Any, *args: Any, **options: Any
) -> None:
    """Records that an output was sent, so that /health notices a stuck detokenizer."""
    if sender.socket is not None and isinstance(output, BatchTokenIDOutput):
        heartbeat.mark(heartbeat.SENT)
    original(sender, output, *args, **options)
