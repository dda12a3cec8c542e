"""Repairs a request to /v1/messages."""

from __future__ import annotations

import json
from typing import Any

from glm_server.api.repair.parts import (
    Json,
    cannot_offer,
    note,
    objects,
    readable_arguments,
    text_of_data,
)

_READABLE = (None, "text", "tool_use", "tool_result", "tool_reference", "search_result", "thinking")


def repair(request: Json) -> None:
    if "system" in request:
        request["system"] = _readable(request["system"])
    for message in objects(request.get("messages")):
        message["content"] = _readable(message.get("content"))
    for tool in objects(request.get("tools")):
        if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
            cannot_offer(tool)
            request["tools"].remove(tool)


def _readable(content: Any) -> Any:
    if objects(content) != content:
        return content
    return [_block(each) for each in content if each.get("type") != "redacted_thinking"]


def _block(block: Json) -> Json:
    kind = block.get("type")
    if kind == "tool_result" and "content" in block:
        return block | {"content": _readable(block["content"])}
    if kind == "tool_use" and not isinstance(block.get("input"), dict):
        return block | {"input": json.loads(readable_arguments(block.get("input")))}
    if kind in _READABLE:
        return block
    return {"type": "text", "text": _document(block) if kind == "document" else note(kind)}


def _document(block: Json) -> str:
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    content = source.get("content")
    if source.get("type") == "text":
        text = source.get("data")
    elif isinstance(content, list):
        text = "\n".join(str(_block(each).get("text", "")) for each in objects(content))
    else:
        text = content or text_of_data(source.get("media_type"), source.get("data"))
    parts = block.get("title"), block.get("context"), note("document") if text is None else text
    return "\n".join(str(part) for part in parts if part)
