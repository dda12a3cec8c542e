"""One schema that says what two do. The grammar compiler reads only one of them at a time."""

from __future__ import annotations

from typing import Any

from glm_server.api.schemas.reading import comparable

Schema = dict[str, Any]
# The keywords that constrain a value of one type.
KEYWORDS = {
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    },
}
CONSTRAINING = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}.union(
    *KEYWORDS.values()
)


class Unenforceable(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"This server cannot enforce {what} in a schema. Leave it out, or check it yourself."
        )


def listed_types(schema: Schema) -> list[str]:
    stated = schema.get("type", [])
    return stated if isinstance(stated, list) else [stated]


def merged(first: Schema, second: Schema) -> Schema:
    result = first | second
    for key in first.keys() & second.keys() & CONSTRAINING:
        if first[key] != second[key]:
            result[key] = _both(key, first, second)
    for one, other in (first, second), (second, first):
        if (rest := one.get("additionalProperties", True)) is not True:
            for name in other.get("properties", {}).keys() - one.get("properties", {}).keys():
                result["properties"] = {
                    **result["properties"],
                    name: {"allOf": [other["properties"][name], rest]},
                }
    return result


def _both(key: str, first: Schema, second: Schema) -> Any:
    one, other = first[key], second[key]
    if key == "type":
        ours, theirs = (
            {*listed_types(it), *["integer"] * ("number" in listed_types(it))}
            for it in (first, second)
        )
        if common := sorted(ours & theirs):
            return common if len(common) > 1 else common[0]
    elif key == "properties":
        shared = one.keys() & other.keys()
        return one | other | {name: {"allOf": [one[name], other[name]]} for name in shared}
    elif key in ("items", "additionalProperties", "propertyNames"):
        return {"allOf": [one, other]}
    elif key == "required":
        return list(dict.fromkeys([*one, *other]))
    elif key == "enum":
        allowed = set(map(comparable, other))
        return [value for value in one if comparable(value) in allowed]
    elif key.startswith(("min", "exclusiveMin")):
        return max(one, other)
    elif key.startswith(("max", "exclusiveMax")):
        return min(one, other)
    raise Unenforceable(f"two different `{key}` for one value")
