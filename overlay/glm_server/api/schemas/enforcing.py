"""Rewrites a schema into what xgrammar enforces. Left alone, it would skip parts without a word."""

from __future__ import annotations

import itertools
import re
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import UnknownType
from pydantic_core import SchemaError, SchemaValidator, core_schema

from glm_server.api.schemas.merging import (
    CONSTRAINING,
    KEYWORDS,
    Schema,
    Unenforceable,
    listed_types,
    merged,
)
from glm_server.api.schemas.reading import comparable, reference_depth, referred, types_of

_NEVER_ENFORCED = ("not", "if", "dependentRequired", "dependentSchemas", "dependencies", "contains")
_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_LARGEST = 2**63 - 1024  # the compiler holds bounds as int64, by way of a double
_MOST_PARTS = 50_000  # each value of an `enum` is one
_PARTS_FOR_A_PATTERN = 1000  # beside an `enum`, where we compile it ourselves
_MOST_REFERENCE_DEPTH = 4000
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?[=!]|.", re.DOTALL)


def enforceable(schema: Any) -> Any:
    """Whatever the result allows, `schema` does too, `format` aside."""
    try:
        result = _Rewriter(schema).rewritten(schema)
    except (TypeError, AttributeError, RecursionError, SchemaError, UnknownType):
        raise ValueError("The schema is malformed, or is defined by itself alone.") from None
    if reference_depth(result) > _MOST_REFERENCE_DEPTH:  # the compiler would overflow its stack
        raise Unenforceable(f"`$ref`s whose depths add up to more than {_MOST_REFERENCE_DEPTH:,}")
    return result


def is_enforceable(schema: Any) -> bool:
    try:
        enforceable(schema)
    except ValueError:
        return False
    return True


def enforceable_within(tag: Any) -> Any:
    """For the schemas in a structural tag, which is how tools are constrained."""
    if isinstance(tag, list):
        return list(map(enforceable_within, tag))
    if not isinstance(tag, dict):
        return tag
    return {
        key: (enforceable if key in ("json_schema", "schema") else enforceable_within)(value)
        for key, value in tag.items()
    }


class _Rewriter:
    def __init__(self, root: Any) -> None:
        self._root, self._parts = root, 0

    def rewritten(self, schema: Any) -> Any:
        if not isinstance(schema := self._flattened(schema), dict):
            return schema
        _refuse_what_is_skipped(schema)
        definitions = {
            key: {name: self.rewritten(each) for name, each in schema.pop(key).items()}
            for key in ("$defs", "definitions")
            if key in schema
        }
        if "anyOf" in schema or "oneOf" in schema:
            return definitions | self._branches(schema)
        self._count(_PARTS_FOR_A_PATTERN * bool("pattern" in schema and _values(schema)))
        schema = _narrowed(schema)
        for key in {"properties", "patternProperties"} & schema.keys():
            schema[key] = {name: self.rewritten(each) for name, each in schema[key].items()}
        for key in {"items", "additionalProperties", "propertyNames"} & schema.keys():
            schema[key] = self.rewritten(schema[key])
        if "prefixItems" in schema:
            schema["prefixItems"] = list(map(self.rewritten, schema["prefixItems"]))
        if forbidden := [name for name, it in schema.get("properties", {}).items() if it is False]:
            if set(forbidden) & set(schema.get("required", ())):
                raise Unenforceable("a property that is both required and forbidden")
            schema["properties"] = {k: v for k, v in schema["properties"].items() if v is not False}
        return definitions | schema

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > _MOST_PARTS:
            raise Unenforceable(f"more than {_MOST_PARTS:,} parts")

    def _flattened(self, schema: Any, *, follow: bool = False) -> Any:
        """A copy with no `allOf`. A `$ref` stays if it stands alone, since it may be recursive."""
        self._count(1)
        if not isinstance(schema, dict):
            return schema
        self._count(len(_values(schema)))
        own = dict(schema)
        parts = list(own.pop("allOf", ()))
        if (
            len(parts) == 1
            and not follow
            and not own.keys() & CONSTRAINING
            and parts[0] is not False
        ):
            return self._flattened(own | ({} if parts[0] is True else parts[0]))
        if "$ref" in own and (follow or parts or len(own.keys() & CONSTRAINING) > 1):
            if (target := referred(own.pop("$ref"), self._root)) is None:
                raise Unenforceable("a `$ref` that leads nowhere")
            parts.append(target)
        for part in parts:
            if (part := self._flattened(part, follow=True)) is False:
                return False
            own = own if part is True else merged(own, part)
        return own

    def _branches(self, schema: Schema) -> Schema:
        """The compiler ignores what stands beside `anyOf`, and takes `oneOf` for `anyOf`."""
        is_exclusive = "oneOf" in schema
        branches = schema.pop("oneOf" if is_exclusive else "anyOf")
        if schema.keys() & CONSTRAINING:
            types = set(listed_types(schema)) and types_of({"type": schema["type"]}, None)
            fitting = (
                it for it in branches if not types or types & (types_of(it, self._root) or types)
            )
            branches = [{"allOf": [schema, branch]} for branch in fitting]
        if is_exclusive:
            whole = (self._flattened(branch, follow=True) for branch in branches)
            if not all(itertools.starmap(self._are_apart, itertools.combinations(whole, 2))):
                raise Unenforceable("a `oneOf` whose branches overlap (`anyOf` works)")
        return {"anyOf": list(map(self.rewritten, branches))}

    def _are_apart(self, one: Schema, other: Schema) -> bool:
        self._count(1 + (len(_values(one)) + len(_values(other))) // 8)
        ours, theirs = types_of(one, self._root), types_of(other, self._root)
        if ours and theirs and not ours & theirs:
            return True
        if (ours_listed := _values(one)) and (theirs_listed := _values(other)):
            return set(map(comparable, ours_listed)).isdisjoint(map(comparable, theirs_listed))
        return self._lacks(one, other) and self._lacks(other, one)

    def _lacks(self, written: Schema, other: Schema) -> bool:
        """Whether an object that was written for one schema must fail the other."""
        ours, theirs = written.get("properties", {}), other.get("properties", {})
        is_closed = bool(ours) and written.get("additionalProperties", False) is False
        if is_closed and set(other.get("required", ())) - ours.keys():
            return True
        return any(
            name not in theirs and other.get("additionalProperties") is False
            if name not in theirs or name not in ours
            else self._are_apart(*(self._flattened(it[name], follow=True) for it in (ours, theirs)))
            for name in written.get("required", ())
        )


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _refuse_what_is_skipped(schema: Schema) -> None:
    for keyword in _NEVER_ENFORCED:
        if keyword in schema:
            raise Unenforceable(f"`{keyword}`")
    if schema.pop("uniqueItems", False):
        raise Unenforceable("`uniqueItems`")
    if "multipleOf" in schema and "number" in (listed_types(schema) or ["number"]):
        raise Unenforceable("`multipleOf` for numbers that need not be whole")
    if "pattern" in schema and schema.keys() & {"minLength", "maxLength"}:
        raise Unenforceable("`pattern` together with a length")
    if {"(?=", "(?!"} & set(_REGEX_TOKEN.findall(schema.get("pattern", ""))):
        raise Unenforceable("a lookahead in a `pattern`")


def _fitting_values(schema: Schema) -> list[Any]:
    values = _values(schema)
    if "const" in schema and "enum" in schema:
        values = merged({"enum": values}, {"enum": schema["enum"]})["enum"]
    if "pattern" in schema:  # pydantic matches in linear time, and Python's `re` may never end
        text = core_schema.str_schema(pattern=schema["pattern"])
        matches = SchemaValidator(text).isinstance_python
        values = [value for value in values if not isinstance(value, str) or matches(value)]
    others = {"type", "minLength", "maxLength", *KEYWORDS["number"]}
    validator = Draft202012Validator({key: schema[key] for key in schema.keys() & others})
    return list(filter(validator.is_valid, values))


def _narrowed(schema: Schema) -> Schema:
    if _values(schema):
        if not (values := _fitting_values(schema)):
            raise Unenforceable("an `enum` of which no value fits")
        return {"enum": values}
    if "type" not in schema and (
        implied := [t for t, words in KEYWORDS.items() if words & schema.keys()]
    ):
        schema["type"] = implied[0]
    if schema.get("format") not in _FORMATS or schema.keys() & KEYWORDS["string"]:
        schema.pop("format", None)  # to JSON Schema it is only a note
    if "integer" in listed_types(schema):
        for key in schema.keys() & KEYWORDS["number"]:
            if ("ax" in key and schema[key] > _LARGEST) or (
                "in" in key and schema[key] < -_LARGEST
            ):
                schema[key] = _LARGEST if schema[key] > 0 else -_LARGEST
    if unlisted := [n for n in schema.get("required", ()) if n not in schema.get("properties", {})]:
        rest = schema.get("additionalProperties", True)
        schema["properties"] = schema.get("properties", {}) | dict.fromkeys(unlisted, rest)
    return schema
