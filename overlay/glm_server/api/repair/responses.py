"""Repairs a request to /v1/responses."""

from __future__ import annotations

from typing import Any

from glm_server.api.repair.parts import (
    Json,
    cannot_offer,
    note,
    objects,
    readable_arguments,
    text_of_file,
)

_CALLS, _RESULTS = (
    ("function_call", "custom_tool_call"),
    ("function_call_output", "custom_tool_call_output"),
)


def repair(request: Json) -> dict[str, Json]:
    """The model knows no namespaces. Returns the namespace and name behind each joined name."""
    names: dict[str, Json] = {}
    items, tools = objects(request.get("input")), objects(request.get("tools"))
    if items == request.get("input"):
        request["input"] = list(map(_item, items))
    if tools == request.get("tools"):
        request["tools"] = [flat for tool in tools for flat in _offered(tool, None, names)]
    if isinstance(choice := request.get("tool_choice"), dict):
        request["tool_choice"] = _with_joined_name(choice)
    return names


def _with_joined_name(named: Json) -> Json:
    rest = {key: value for key, value in named.items() if key != "namespace"}
    return (
        rest | {"name": f"{space}.{named.get('name')}"}
        if (space := named.get("namespace"))
        else rest
    )


def _offered(tool: Json, space: Json | None, names: dict[str, Json]) -> list[Json]:
    kind = tool.get("type", "function" if space else None)
    if kind == "namespace" and not space:
        members = [it for each in objects(tool.get("tools")) for it in _offered(each, tool, names)]
        if members and tool.get("description"):  # said once, for all of them
            members[0]["description"] = (
                f"{tool['description']}\n\n{members[0].get('description') or ''}"
            )
        return members
    if kind not in ("function", "custom", None):
        cannot_offer(tool)
        return []
    flat = tool | {"type": kind, "strict": tool.get("strict") or False}
    if space:
        named = {"namespace": space.get("name"), "name": tool.get("name")}
        flat |= _with_joined_name(named)
        names[str(flat["name"])] = named
    return [flat]


def _item(item: Json) -> Json:
    kind = item.get("type")
    if kind == "item_reference":  # a note in its place would lose the conversation unnoticed
        raise ValueError("This server stores no items. Set store to false, and send them whole.")
    if kind == "function_call":
        item = item | {"arguments": readable_arguments(item.get("arguments"))}
    if kind in _CALLS:
        return _with_joined_name(item)
    if kind in _RESULTS:
        return item | {"output": _readable(item.get("output") or "")}
    if kind == "reasoning":
        return item
    if kind in (None, "message") and "content" in item:
        # With a phase, sglang makes two turns of one turn's text and calls.
        return item | {"content": _readable(item["content"]), "phase": None}
    return item if kind is None else {"role": "user", "content": note(kind)}


def _readable(content: Any) -> Any:
    if objects(content) != content:
        return content
    return [{"type": "input_text", "text": _text(part)} for part in content]


def _text(part: Json) -> Any:
    if part.get("type") == "input_file":
        return text_of_file(part)
    return part["text"] if "text" in part else part.get("refusal") or note(part.get("type"))
