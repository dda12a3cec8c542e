"""Reads a request's body, and has it repaired for its route."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from glm_server.api.repair import chat, messages, responses

MAX_CONTAINERS = 1 << 17  # objects and lists; sglang validates each of them on the event loop
_MAX_TOKENS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Repaired:
    body: bytes
    is_streamed: bool = False
    thinking_budget: int | None = None
    tool_names: dict[str, dict[str, Any]] = field(default_factory=dict)


def repaired(path: str, body: bytes, context: int) -> Repaired:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        return Repaired(body)  # which sglang refuses in each protocol's words
    _check_size(request)
    names = {}
    if path == "/v1/responses":
        names = responses.repair(request)
    elif path.startswith("/v1/messages"):
        messages.repair(request)
    else:
        chat.repair(request)
    for key in _MAX_TOKENS:  # once the prompt is counted, it shrinks to what is left
        if type(request.get(key)) is int:
            request[key] = min(request[key], context)
    thinking = request.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    # JavaScript cuts strings between the halves of a surrogate pair.
    text = json.dumps(request, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return Repaired(
        text.decode("utf-16", "replace").encode(),
        request.get("stream") is True,
        budget if type(budget) is int and budget >= 0 else None,
        names,
    )


def _check_size(request: Any) -> None:
    waiting, count = [request], 0
    while waiting:
        values = each.values() if isinstance(each := waiting.pop(), dict) else each
        inner = [value for value in values if type(value) in (dict, list)]
        if (count := count + len(inner)) > MAX_CONTAINERS:
            raise ValueError(f"A request may hold {MAX_CONTAINERS:,} objects and lists.")
        waiting += inner
