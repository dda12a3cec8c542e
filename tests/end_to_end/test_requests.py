"""No request can end the server, or earn a 500."""

import dataclasses
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from glm_server.api.gate import MAX_BODY_BYTES

QUESTION = [{"role": "user", "content": "Hello!"}]
VALID = {
    "/generate": {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 2}},
    "/v1/completions": {"model": "glm-5", "prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 2},
    "/v1/messages": {"model": "glm-5", "messages": QUESTION, "max_tokens": 2},
    "/v1/responses": {"model": "glm-5", "input": "Hello!", "max_output_tokens": 4},
    "/v1/detokenize": {"tokens": [1]},
    "/v1/tokenize": {"prompt": "Hello"},
}
GENERATE, COMPLETE, CHAT, MESSAGES, RESPONSES, DETOKENIZE, _ = VALID


def sampling(**fields):
    return {"sampling_params": {"max_new_tokens": 2, **fields}}


def schema(body):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": body}}
    }


@pytest.fixture(autouse=True)
def still_generates(demo):
    yield
    assert len(demo.generate([1, 2], 2)["output_ids"]) == 2


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        *((GENERATE, {"input_ids": ids}) for ids in ([999999], [-5], [512], [[1], [512]], [])),
        *((COMPLETE, {"prompt": ids}) for ids in ([999999], [-5])),
        (CHAT, {"input_ids": [999999]}),
        (CHAT, {"logprobs": True, "top_logprobs": 600}),
        (COMPLETE, {"logprobs": 600}),
        (GENERATE, {"return_logprob": True, "top_logprobs_num": 600}),
        (GENERATE, {"return_logprob": True, "token_ids_logprob": [512]}),
        *((route, {"top_k": 10**12}) for route in (COMPLETE, CHAT, MESSAGES, RESPONSES)),
        (GENERATE, sampling(top_k=10**12)),
        *((DETOKENIZE, {"tokens": ids}) for ids in ([-1], [2**40], [[1], [512]])),
        (CHAT, {"n": 1000}),
        (GENERATE, sampling(n=10**12)),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 3}),
        (GENERATE, {"input_ids": [1] * 9000}),
        (CHAT, {"max_tokens": -1}),
        (CHAT, schema({"type": "no such type"})),
        (CHAT, {"logit_bias": {"1": 1e39}}),
        (CHAT, {"repetition_penalty": 1e-40}),
        (CHAT, {"min_tokens": 1, "stop_token_ids": [512]}),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
        (GENERATE, sampling(regex="a\0")),
        (GENERATE, sampling(regex="a", min_new_tokens=2)),
        (GENERATE, sampling(stop_regex="(a*)*b")),
        (GENERATE, sampling(is_normalized=True)),
        (GENERATE, {"input_ids": None, "input_embeds": [[0.0]]}),
        (GENERATE, {"rid": "a"}),
        (CHAT, {"n": 64, "logprobs": True, "top_logprobs": 128, "max_tokens": 100}),
        (GENERATE, sampling(ebnf="root ::= r0\n" + 'r0 ::= "a"\n' * 4000)),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_field_gets_400(http, route, fields):
    assert http.post(route, json=VALID[route] | fields).status_code == 400


@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": "[^\\x00-\\U0010ffff]"},
        {"regex": "(" * 30_000 + "a" + ")" * 30_000},
        {"ebnf": "root ::= root"},
        {"ebnf": "root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000},
        {"json_schema": '{"enum": []}'},
        {"json_schema": '{"$ref": "#"}'},
        {"json_schema": '{"const": "\\u0000"}'},
        {"json_schema": '{"items":' * 30_000 + "{}" + "}" * 30_000},
        {"structural_tag": "[]"},
        {"regex": "(a{99999}){99999}"},
        {"json_schema": '{"type": "array", "minItems": 2000000000}'},
        {
            "ebnf": "root ::= r0\n"
            + "".join(f"r{n} ::= r{n + 1}\n" for n in range(10_000))
            + 'r10000 ::= "a"'
        },
    ],
    ids=lambda grammar: str(grammar)[:40],
)
def test_a_grammar_that_allows_nothing_or_nests_without_end(http, grammar):
    body = VALID[GENERATE] | sampling(temperature=1, top_p=0.9, **grammar)
    reply = http.post(GENERATE, json=body)
    # A dead end shows only while decoding, and sglang reports that as its own failure.
    assert reply.status_code in (200, 400) or "grammar" in reply.text.lower()


def test_a_reply_with_no_limit_ends_before_it_has_too_many_logprobs(http):
    body = {"input_ids": [[1]] * 8, "return_logprob": True, "top_logprobs_num": 128}
    body |= {"token_ids_logprob": [[*range(256)]] * 8, "return_text_in_logprobs": True}
    replies = http.post(GENERATE, json=body | sampling(max_new_tokens=None, ignore_eos=True)).json()
    assert {len(it["output_ids"]) for it in replies} == {131_072 // (8 * (128 + 256))}


def test_broken_json_gets_400(http):
    assert (
        http.post(CHAT, content="{", headers={"Content-Type": "application/json"}).status_code
        == 400
    )


def test_a_huge_body_gets_413_before_it_is_sent(demo):
    with socket.create_connection(("127.0.0.1", demo.port), timeout=30) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nx-api-key: {demo.key}\r\n"
        connection.sendall(f"{head}Content-Length: 100000000\r\n\r\n".encode())
        assert b" 413 " in connection.recv(100)


def test_a_huge_body_of_no_stated_length_gets_413(http):
    assert http.post(CHAT, content=iter([b" " * MAX_BODY_BYTES, b"{}"])).status_code == 413


def test_a_full_queue_gets_503(http):
    body = VALID[GENERATE] | {"sampling_params": {"max_new_tokens": 60, "ignore_eos": True}}
    with ThreadPoolExecutor(60) as pool:
        statuses = set(pool.map(lambda _: http.post(GENERATE, json=body).status_code, range(60)))
    assert statuses == {200, 503}


numbers = st.sampled_from(
    [
        -(2**63),
        -(2**31) - 1,
        -5,
        -1,
        0,
        1,
        2,
        3,
        511,
        512,
        2**31,
        10**12,
        2**63,
        1e-45,
        0.5,
        2.5,
        1e39,
        -1e39,
    ]
)
leaves = (
    numbers
    | st.booleans()
    | st.sampled_from([None, "", "a", "1", "-1", "\0", "{", "x" * 20, "none"])
)
values = (
    leaves
    | st.lists(leaves, max_size=3)
    | st.lists(st.lists(numbers, max_size=2), max_size=2)
    | st.dictionaries(
        st.sampled_from(["1", "-1", "600", "type", "id", "effort"]), leaves, max_size=2
    )
)
# Left out, a limit on the reply would make each example run to the end of the context.
LENGTHS = {
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "sampling_params",
}


@pytest.fixture(scope="module")
def field_names(demo, http, sglang_plugin):
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.openai import protocol
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    fields = {
        "sampling": SamplingParams.__struct_fields__,
        GENERATE: [field.name for field in dataclasses.fields(GenerateReqInput)],
        COMPLETE: protocol.CompletionRequest.model_fields,
        CHAT: protocol.ChatCompletionRequest.model_fields,
        MESSAGES: AnthropicMessagesRequest.model_fields,
        RESPONSES: protocol.ResponsesRequest.model_fields,
        DETOKENIZE: protocol.DetokenizeRequest.model_fields,
    }
    return {target: sorted(set(names) - LENGTHS) for target, names in fields.items()}.get


@pytest.mark.parametrize(
    "target", ["sampling", GENERATE, COMPLETE, CHAT, MESSAGES, RESPONSES, DETOKENIZE]
)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_value_in_any_field(http, field_names, target, data):
    names = st.sampled_from(field_names(target))
    fields = data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    route, fields = (GENERATE, sampling(**fields)) if target == "sampling" else (target, fields)
    scored = {"return_logprob": True} if target == GENERATE else {}
    reply = http.post(route, json=VALID[route] | scored | fields)
    assert reply.status_code < 500, json.dumps(fields)
