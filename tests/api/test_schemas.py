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
        STRING | {"pattern": r"^[(?!]?[a-c]+$"},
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


def test_a_pattern_beside_an_enum_cannot_backtrack():
    schema = {"enum": ["ok", "a" * 60 + "!", 5], "pattern": "^([a-z]+)*$"}
    assert enforceable(schema) == {"enum": ["ok", 5]}


def test_long_enums_are_compared_as_sets():
    numbers = list(range(25_000))
    assert enforceable({"enum": numbers, "minimum": 5}) == {"enum": numbers[5:]}
    both = {"allOf": [{"enum": numbers[:20_000]}, {"enum": [True, 2.0, *range(19_999, 40_000)]}]}
    assert enforceable(both) == {"enum": [2, 19_999]}


def chain_of_references(links, wrap=lambda it: it):
    steps = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{links}": INTEGER}}


def nested(schema):
    for _ in range(50):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain_of_references(15_000), "depths add up"),
        (chain_of_references(300, nested), "depths add up"),
        ({"enum": list(range(60_000))}, "50,000 parts"),
        ({"anyOf": [{"enum": ["a"], "pattern": "a"}] * 60}, "50,000 parts"),
        (STRING | {"pattern": r"^(?!\.)[0-9.]+$"}, "lookahead"),
    ],
    ids=["a chain", "a nested chain", "values", "patterns", "a lookahead"],
)
def test_a_schema_past_a_limit_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        enforceable(schema)


def test_the_longest_chain_that_is_allowed_compiles():
    from xgrammar import Grammar
    from xgrammar.testing import _is_grammar_accept_string as accepts

    assert accepts(
        Grammar.from_json_schema(json.dumps(enforceable(chain_of_references(1333)))), "7"
    )
