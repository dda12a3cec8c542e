"""The reply's parser, against what the chat template renders."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from glm_server.api.reply.calls import CallParser, CallPart, joined
from glm_server.api.reply.thinking import ThinkingParser
from synthetic.tokenizer import TAGS, build_tokenizer

TOKENIZER = build_tokenizer()
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
pieces = st.sampled_from(
    [*TAGS, "<", ">", "</arg_", '"', "\\", "\n", " ", "null", "12", "{}", "é中😀"]
)
texts = st.lists(pieces | st.text(max_size=3), max_size=6).map("".join)
values = st.recursive(
    texts
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}


def parse(chunks, parameters=None):
    thinking, answer = (
        ThinkingParser(is_thinking=True, has_tools=True),
        CallParser({"f": parameters}),
    )
    reasoning, rest = zip(*map(thinking.feed, chunks), thinking.finish(), strict=True)
    events = joined([event for text in rest for event in answer.feed(text)] + answer.finish())
    calls = [(it.name, it.arguments) for it in events if isinstance(it, CallPart)]
    return "".join(reasoning), "".join(it for it in events if isinstance(it, str)), calls


def cut(data, text):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@SEEDED
@given(
    st.dictionaries(st.text("abc_ ", min_size=1), values, max_size=3), st.integers(1, 2), st.data()
)
def test_any_arguments_in_any_chunks_come_back_equal(arguments, count, data):
    for value in arguments.values():  # the format's one ambiguity
        bare = "".join((value if isinstance(value, str) else json.dumps(value)).split())
        assume("</arg_value><arg_key>" not in bare and "</arg_value></tool_call>" not in bare)
    calls = [{"function": {"name": "f", "arguments": arguments}}] * count
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": "So.", "tool_calls": calls}
    written = TOKENIZER.apply_chat_template([turn], tokenize=False).partition("<think>")[2]
    schema = {
        "properties": {key: {"type": TYPES.get(type(it), "null")} for key, it in arguments.items()}
    }
    for chunks in cut(data, written), list(written):
        reasoning, text, found = parse(chunks, schema)
        assert (reasoning, text) == ("Hm.", "So.")
        assert [(name, json.loads(it)) for name, it in found] == [("f", arguments)] * count


@SEEDED
@given(
    st.lists(pieces | st.sampled_from([*TAGS, "f", "<tool_call>f</tool_call>"]), max_size=14).map(
        "".join
    ),
    st.data(),
)
def test_chunks_never_matter_whatever_is_written(written, data):
    assert parse(cut(data, written)) == parse([written]) == parse(list(written))


CALL = "<tool_call>f</tool_call>"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"a{CALL}", ("a", "", [("f", "{}")])),
        (f"a{CALL}\n{CALL}</think>", ("a", "", [("f", "{}")] * 2)),
        (f"a{CALL} or not</think>b", (f"a{CALL} or not", "b", [])),
        (f"a{CALL}</think>{CALL}", (f"a{CALL}", "", [("f", "{}")])),
        (
            "the <tool_call> tag</think>a <tool_call> b <",
            ("the <tool_call> tag", "a <tool_call> b <", []),
        ),
        ("<tool_call>f<arg_key>k</think>b", ("<tool_call>f<arg_key>k", "b", [])),
        ("<think>a</think> b\n", ("a", " b\n", [])),
        (
            "</think><tool_call>g\n<arg_key>k</arg_key>\n<arg_value>v</arg_value>\n</tool_call>\n",
            ("", "", [("g", '{"k": "v"}')]),
        ),
        ("</think><tool_call>f<arg_key>k</arg_key><arg_value>v", ("", "", [("f", '{"k": ')])),
    ],
)
def test_unusual_replies(written, expected):
    assert parse(list(written)) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/text"}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "number"]}, "1.50", "1.50"),
        ({"properties": {"a": {}}}, '{"a":1}', {"a": 1}),
        ({"items": {}}, "[1,\n2]", [1, 2]),
        ({}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, '"5"', 5),
        ({"type": "integer"}, str(2**70), 2**70),
        ({"type": "boolean"}, " True\n", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, "{broken", "{broken"),
    ],
)
def test_types_follow_the_schema(schema, written, value):
    parameters = {"allOf": [{"properties": {"k": schema}}], "$defs": {"text": {"type": "string"}}}
    reply = f"</think><tool_call>f<arg_key>k</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert json.loads(parse([reply], parameters)[2][0][1]) == {"k": value}
