"""What a schema allows. It comes from a client, so any part of it may be malformed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import unquote

_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset({*_NAMES.values(), "null"})


def type_of(value: Any) -> str:
    return _NAMES.get(type(value), "null")


def comparable(value: Any) -> Hashable:
    """Equal for values that JSON Schema takes for equal, such as 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, comparable(each)) for name, each in value.items())
    if isinstance(value, list):
        return "array", *map(comparable, value)
    return isinstance(value, bool), value


def reference_depth(schema: Any) -> int:
    """A bound on how deep a reader can get who follows each `$ref` once."""
    depths: dict[str, int] = {}
    waiting = [(schema, 1)]
    while waiting:
        each, depth = waiting.pop()
        if isinstance(each, dict):
            if isinstance(target := each.get("$ref"), str):
                depths[target] = max(depths.get(target, 0), depth)
            each = list(each.values())
        if isinstance(each, list):
            waiting += ((part, depth + 1) for part in each)
    return sum(depths.values())


def referred(reference: Any, root: Any) -> Any:
    """None if it does not lead to a part of `root`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    try:
        for word in unquote(reference).split("/")[1:]:
            word = word.replace("~1", "/").replace("~0", "~")
            root = root[int(word) if isinstance(root, list) else word]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """`schema`, and every other that speaks of the same value."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(referred(each.get("$ref"), root))
            for keyword in "anyOf", "oneOf", "allOf":
                waiting += branches if isinstance(branches := each.get(keyword), list) else ()


def types_of(schema: Any, root: Any) -> set[str]:
    """Empty if it does not say."""
    types: set[str] = set()
    for each in alternatives(schema, root):
        stated = each.get("type")
        types |= {str(name) for name in (stated if isinstance(stated, list) else [stated])}
        values = [each["const"]] if "const" in each else each.get("enum")
        types |= set(map(type_of, values if isinstance(values, list) else ()))
        types |= {"null"} if each.get("nullable") is True else set()
    return (types | {"integer"} if "number" in types else types) & ALL_TYPES
