"""What xgrammar allows under a rewritten schema, against jsonschema on the original."""

import json

import pytest
from jsonschema import Draft202012Validator

from glm_server.api.schemas.enforcing import enforceable

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
VALUES = [
    1,
    7,
    -1,
    1.5,
    "a",
    "a.",
    "abc",
    None,
    [],
    [1],
    ["a"],
    {},
    {"a": 1},
    {"a": 7},
    {"a": "a"},
    {"b": 1},
    {"a": 1, "b": 1},
    {"a": 7, "b": "a"},
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [record(a=INTEGER), record(b=INTEGER)]},
        {"allOf": [record(a=INTEGER), record(a={"minimum": 5})]},
        {"allOf": [{"$ref": "#/$defs/a"}, record(b=STRING)], "$defs": {"a": record(a=INTEGER)}},
        {"$ref": "#/$defs/n", "minimum": 5, "$defs": {"n": INTEGER}},
        {"allOf": [{"$ref": "#/$defs/n"}], "description": "", "$defs": {"n": INTEGER}},
        {
            "type": "object",
            "properties": {"a": INTEGER, "b": INTEGER},
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        {"oneOf": [record(a={"const": 1}), record(a={"const": 7})]},
        {"oneOf": [record(a=INTEGER), record(b=INTEGER)]},
        {"oneOf": [INTEGER, STRING]},
        {"type": "array", "items": {"anyOf": [INTEGER, {"$ref": "#"}]}, "uniqueItems": False},
        {"minimum": 5},
        {"required": ["a"]},
        INTEGER | {"enum": [1, "a"]},
        INTEGER | {"minimum": 0, "maximum": 2**64 - 1},
        STRING | {"format": "path", "maxLength": 2},
        STRING | {"pattern": r"^(?!^[-+.]*$)(?!(x)[)])[a-c]+$"},
    ],
    ids=str,
)
def test_the_grammar_allows_only_what_the_schema_does(schema):
    from xgrammar import Grammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    grammar = Grammar.from_json_schema(json.dumps(enforceable(schema)))
    allowed = [value for value in VALUES if accepts(grammar, json.dumps(value))]
    assert allowed
    assert all(map(Draft202012Validator(schema).is_valid, allowed))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"not": STRING}), "`not`"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "overlap"),
        ({"allOf": [INTEGER, STRING]}, "two different `type`"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        (STRING | {"pattern": "a+", "maxLength": 2}, "with a length"),
        ({"allOf": [{"$ref": "#"}, INTEGER]}, "by itself"),
        ({"properties": 5}, "malformed"),
    ],
)
def test_the_rest_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        enforceable(schema)
