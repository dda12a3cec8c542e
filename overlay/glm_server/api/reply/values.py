"""The type of a tool call's argument. The format writes strings bare, and all else as JSON."""

from __future__ import annotations

import json
from typing import Any

from glm_server.api.schemas.reading import ALL_TYPES, alternatives, type_of, types_of

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_IMPLIED_TYPES = {"properties": "object", "items": "array"}


def argument_types(parameters: Any, key: str) -> frozenset[str]:
    schemas = list(alternatives(parameters, parameters))
    stated = [
        properties[key]
        for each in schemas
        if isinstance(properties := each.get("properties"), dict) and key in properties
    ] or [each.get("additionalProperties") for each in schemas]
    types = frozenset().union(*(types_of(each, parameters) for each in stated))
    implied = (
        name
        for each in stated
        for branch in alternatives(each, parameters)
        for keyword, name in _IMPLIED_TYPES.items()
        if keyword in branch
    )
    return types.union(implied) or ALL_TYPES


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, types: frozenset[str]) -> str:
    """What fits none of `types` stays a string, so that the client can tell the model."""
    if "string" in types:
        value = _parsed(text)
        # Only what the template would have written for such a value counts as one.
        is_other = value and type_of(value[0]) in types - {"string"}
        return text if is_other and _rendered(value[0]) == text else quoted(text)
    bare = _PYTHON_WORDS.get(text.strip(), text.strip())
    if (value := _parsed(bare)) and isinstance(value[0], str):  # such as "5" for a number
        inner = _parsed(value[0])
        return value[0] if inner and type_of(inner[0]) in types else bare
    return bare if value else quoted(text)


def _rendered(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed(text: str) -> list[Any]:
    """The one value of `text`, or none. `int` refuses NaN and Infinity, as JSON does."""
    try:
        return [json.loads(text, parse_constant=int)]
    except (ValueError, RecursionError):
        return []
