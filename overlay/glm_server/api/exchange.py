"""What is known of the request in hand, shared between the relay and the hooks in sglang."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from glm_server.api.failures import Failure, Protocol
from glm_server.api.repair.body import Repaired


@dataclass
class Exchange:
    path: str
    request: Repaired
    submitted: asyncio.Event = field(default_factory=asyncio.Event)  # it passed our checks
    sequences: int = 1  # its prompts times n
    has_output: bool = False
    failure: Failure | None = None
    is_held_to_context: bool = False  # its max_tokens did not fit
    finish: dict[str, Any] = field(default_factory=dict)  # the scheduler's reason
    client_ids: dict[str, str] = field(default_factory=dict)  # by the engine's own

    @property
    def protocol(self) -> Protocol:
        return Protocol.of(self.path)

    @property
    def only_counts(self) -> bool:
        return self.path.endswith(("/count_tokens", "/tokenize"))

    def anthropic_stop(self) -> dict[str, str]:
        """Where sglang's own `stop_reason` would be wrong, the right fields."""
        if isinstance(matched := self.finish.get("matched"), str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        if self.finish.get("type") == "length" and self.is_held_to_context:
            return {"stop_reason": "model_context_window_exceeded"}
        return {}


current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
