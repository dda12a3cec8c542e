"""With both tools and a JSON format, a reply is calls or that JSON. sglang allows only the JSON."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from glm_server.engine.http.parsers import CallDetector

_KIND = "call_or_answer"


def constraint_for(request: Any, *, has_format: bool) -> tuple[str, Any] | None:
    """Responses keeps its format out of the chat request, and says `has_format` instead."""
    has_format |= getattr(request.response_format, "type", "") in ("json_schema", "json_object")
    if not (has_format and request.tools and request.tool_choice == "auto"):
        return None
    tools = [it.model_copy(deep=True) for it in request.tools]
    for tool in tools:
        tool.function.strict = bool(tool.function.strict)
    tag = CallDetector().get_structural_tag(
        tools, "required", parallel_tool_calls=request.parallel_tool_calls
    )
    return _KIND, tag.format.model_dump(by_alias=True)


def sampling_params(
    original: Callable[..., Any], *args: Any, tool_call_constraint: Any = None, **options: Any
) -> Any:
    kind, calls = tool_call_constraint or (None, None)
    if kind != _KIND:
        return original(*args, tool_call_constraint=tool_call_constraint, **options)
    sampling = original(*args, **options)
    answer = {"type": "json_schema", "json_schema": json.loads(sampling.pop("json_schema"))}
    either = {"type": "or", "elements": [calls, answer]}
    return sampling | {"structural_tag": json.dumps({"type": "structural_tag", "format": either})}
