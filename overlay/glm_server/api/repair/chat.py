"""Repairs a request to /v1/chat/completions."""

from __future__ import annotations

from glm_server.api.repair.parts import (
    Json,
    cannot_offer,
    note,
    objects,
    readable_arguments,
    text_of_file,
)


def repair(request: Json) -> None:
    for message in objects(request.get("messages")):
        role = message.get("role")
        for part in objects(message.get("content")):
            _make_readable(part, role)
        for call in objects(message.get("tool_calls")):
            if isinstance(custom := call.pop("custom", None), dict):
                function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
                call.update(type="function", function=function)
            if isinstance(function_call := call.get("function"), dict):
                function_call["arguments"] = readable_arguments(function_call.get("arguments"))
        if role == "user" and message.get("content", "") is None:
            message["content"] = ""
        # GLM's templates know neither role, and would drop the message.
        if role in ("developer", "function"):
            message["role"] = "system" if role == "developer" else "tool"
        if isinstance(message.get("reasoning"), str):  # vLLM's and OpenRouter's name for it
            message.setdefault("reasoning_content", message["reasoning"])
    for tool in objects(request.get("tools")):
        if "function" not in tool and tool.get("type", "function") != "function":
            cannot_offer(tool)
            request["tools"].remove(tool)


def _make_readable(part: Json, role: object) -> None:
    kind = part.get("type")
    if kind in (None, "text", "tool_reference") or (
        kind in ("thinking", "reasoning") and role == "assistant"
    ):
        return
    text = (
        text_of_file(part.get("file"))
        if kind == "file"
        else part.get("refusal") or part.get("text")
    )
    part.clear()
    part.update(type="text", text=text or note(kind))
