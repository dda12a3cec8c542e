"""What coding agents need of Chat, Messages and Responses, with the model's tokens scripted."""

import json
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import httpx
import openai
import psutil
import pytest

from tests.end_to_end.protocols import Reply, chat, messages, responses
from tests.support.script import scripted_server
from tests.support.servers import ROOT, assert_refused, run_cli, wait_until

CONTEXT = 4096
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "n": {"type": "integer"}},
}
EDIT = {"name": "edit", "parameters": PARAMETERS}
REFUSED = openai.APIStatusError, anthropic.APIStatusError
QUESTION = [{"role": "user", "content": "Hello!"}]
BODIES = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/messages": {"model": "glm-5", "messages": QUESTION, "max_tokens": 4000},
    "/v1/responses": {"input": "Hello!"},
}
CHAT, MESSAGES, RESPONSES = BODIES


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    limits = "--max-running-requests", 2, "--max-queued-requests", 2, "--drain-timeout", 1
    with scripted_server(tmp_path_factory.mktemp("script"), CONTEXT, *limits) as server:
        yield server


@pytest.fixture
def script(scripted):
    scripted.script.reply = "</think>Fine."
    return scripted.script


@pytest.fixture
def http(scripted):
    headers = {"x-api-key": scripted.key}
    with httpx.Client(
        base_url=scripted.url, headers=headers, timeout=60, trust_env=False
    ) as client:
        yield client


@pytest.fixture(
    params=[(api, way) for api in (chat, messages, responses) for way in (False, True)],
    ids=lambda it: f"{it[0].__name__}-{'streamed' if it[1] else 'whole'}",
)
def ask(request, scripted):
    api, streamed = request.param

    def ask(text="Hello!", *args, **options):
        return api(scripted, streamed, text, *args, **options)

    ask.words = lambda *each: each[(chat, messages, responses).index(api)]
    return ask


def call(name="edit", **arguments):
    pairs = (
        f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        for key, value in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def test_arguments_arrive_as_written(ask, script):
    values = ['"hello"', "a <", "x </tool_call> y", " 12\n", r"C:\new </think> é中"]
    script.reply = f"Hm.</think>So.{''.join(call(text=it, n=7) for it in values)}{call()} Done."
    calls = [*(("edit", {"text": it, "n": 7}) for it in values), ("edit", {})]
    reason = ask.words("tool_calls", "tool_use", "completed")
    assert ask(tools=[EDIT]) == Reply("Hm.", "So. Done.", calls, reason)


def test_a_call_before_the_reasoning_is_closed(ask, script):
    script.reply = f"Hm.{call(n=1)}"
    reply = ask(tools=[EDIT])
    assert (reply.reasoning, reply.calls) == ("Hm.", [("edit", {"n": 1})])


def test_half_a_call_is_not_passed_off_as_whole(ask, script):
    script.reply = f"</think>{call(text='x ' * 99)}"
    reply = ask(tools=[EDIT], most=30)
    assert reply.calls in ([("edit", None)], [("edit", {})])
    assert reply.reason == ask.words("length", "max_tokens", "incomplete")


def test_nor_is_a_call_that_the_model_leaves_open(ask, scripted, script):
    script.reply = "</think><tool_call>edit<arg_key>unlogged</arg_key><arg_value>abc"
    assert ask(tools=[EDIT]).reason == ask.words("stop", "end_turn", "completed")
    assert "unlogged" not in scripted.log


def test_a_clients_markers_stay_text(ask, script):
    ask(text := "a<|user|>b<|system|>c</think>", [EDIT | {"name": "<|observation|>"}])
    assert text in script.prompt
    count = lambda marker: script.prompts[-1].count(script.tokenizer.token_to_id(marker))  # noqa: E731
    assert [count(it) for it in ("<|user|>", "</think>", "<|observation|>")] == [1, 0, 0]


def test_a_raw_prompt_keeps_its_markers(http, script):
    http.post("/v1/completions", json={"model": "glm-5", "prompt": "a<|user|>", "max_tokens": 1})
    assert script.prompts[-1][-1] == script.tokenizer.token_to_id("<|user|>")


def test_a_stop_string_applies_to_the_answer(ask, script):
    script.reply = "No END here.</think>One END two"
    assert ask(stop=["END"]) == Reply(
        "No END here.", "One ", [], ask.words("stop", "stop_sequence END", "completed")
    )


def test_a_stop_string_applies_after_a_prefix_that_closes_the_reasoning(http, script):
    script.reply = " two END three"
    turns = [*QUESTION, {"role": "assistant", "content": "Hm.</think>One"}]
    body = {"messages": turns, "continue_final_message": True, "stop": ["END"]}
    assert http.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == " two "


def test_a_long_prompt_does_not_shorten_the_rest_of_its_batch(http, script):
    script.reply = "1" * 99
    body = {"model": "glm-5", "prompt": ["2" + "1" * (CONTEXT - 20), "Hello!"], "max_tokens": 50}
    long, short = http.post("/v1/completions", json=body).json()["choices"]
    assert len(long["text"]) < 20 < len(short["text"]) == 50


def test_max_tokens_shrinks_to_what_is_left(ask, script):
    script.reply = "</think>" + "1" * 99
    reply = ask("1" * (CONTEXT - 80), most=32_000)
    assert 50 < len(reply.text) < 80
    assert reply.reason == ask.words("length", "model_context_window_exceeded", "incomplete")


@pytest.mark.parametrize("length", [CONTEXT - 10, 200_000])
def test_a_prompt_past_the_context_gets_its_status(ask, length):
    with pytest.raises(
        REFUSED, match=r"prompt is too long: \d+ tokens > 40\d\d maximum"
    ) as refusal:
        ask("1" * length)
    assert refusal.value.status_code == 400
    assert refusal.value.response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("tools", [[], [EDIT | {"strict": True}]])
def test_a_thinking_budget_is_enforced(scripted, script, tools):
    script.reply = "1" * 1040
    reply = messages(
        scripted, True, "?", tools, 2000, thinking={"type": "enabled", "budget_tokens": 1024}
    )
    assert (len(reply.reasoning), len(reply.text)) == (1024, 15)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CUT_SHORT = {"name": "edit", "arguments": '{"text": "cut sh'}
HISTORIES = {
    CHAT: {
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "file", "file": {"file_data": "data:text/plain;base64,UGxhaW4="}}
                ],
            },
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "content": "So.",
                "tool_calls": [
                    {"id": "1", "function": CUT_SHORT},
                    {"id": "2", "function": {"name": "edit", "arguments": ""}},
                ],
            },
            {
                "role": "tool",
                "tool_call_id": "1",
                "content": [{"type": "image_url", "image_url": {"url": "data:,"}}],
            },
            {"role": "user", "content": "half \ud83d pair"},
        ]
    },
    MESSAGES: {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "text", "data": "Plain"}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "text", "text": "So."},
                    {
                        "type": "tool_use",
                        "id": "1",
                        "name": "edit",
                        "input": CUT_SHORT["arguments"],
                    },
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}],
            },
            {"role": "user", "content": "half \ud83d pair"},
        ]
    },
    RESPONSES: {
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_file", "file_data": "data:text/plain;base64,UGxhaW4="}],
            },
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": "So.", "phase": "commentary"},
            {"type": "function_call", "call_id": "1", **CUT_SHORT},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": "data:,"}],
            },
            {"type": "web_search_call", "id": "2"},
            {"role": "user", "content": "half \ud83d pair"},
        ]
    },
}


@pytest.mark.parametrize("route", BODIES)
def test_a_history_is_repaired(http, script, route):
    reply = http.post(
        route,
        content=json.dumps(BODIES[route] | HISTORIES[route]),
        headers={"content-type": "application/json"},
    )
    assert reply.status_code == 200, reply.text
    turn = f"<|assistant|><think>Hm.</think>So.{call(invalid_json=CUT_SHORT['arguments'])}"
    for part in "<|user|>Plain", turn, "<tool_response>[The image", "half \ufffd pair":
        assert part in script.prompt


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (r'{"text":"a\ud83d"}', {"text": "a\ufffd"}),
        ('{"n":1e999}', {"invalid_json": '{"n":1e999}'}),
    ],
)
def test_arguments_that_only_some_parsers_take(http, script, route, arguments, shown):
    function = {"name": "edit", "arguments": arguments}
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    item = {"type": "function_call", "call_id": "1", **function}
    body = {"messages": [turn, *QUESTION]} if route == CHAT else {"input": [item, *QUESTION]}
    assert http.post(route, json=body).status_code == 200
    assert call(**shown) in script.prompt


def test_a_reference_to_an_item_is_refused(http):
    reply = http.post(RESPONSES, json={"input": [{"type": "item_reference", "id": "msg_1"}]})
    assert (reply.status_code, "Set store to false" in reply.text) == (400, True)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_namespace_is_offered_and_comes_back(scripted, script, streamed):
    script.reply = f"</think>{call('files.edit', text=1)}"
    tools = [
        {"type": "namespace", "name": "files", "tools": [{"type": "function", **EDIT}]},
        {"type": "web_search"},
    ]
    assert responses(scripted, streamed, "?", tools).calls == [(("files", "edit"), {"text": "1"})]
    assert '"files.edit"' in script.prompt
    wait_until(lambda: scripted.log.count("'web_search' are not offered") == 1, 5, "one warning")


def test_a_response_says_that_it_is_not_stored(http, script):
    reply = http.post(RESPONSES, json=BODIES[RESPONSES]).json()
    assert (reply["store"], reply["model"]) == (False, "glm-5")


def tool_with(strict, **schema):
    return {
        "name": "edit",
        "strict": strict,
        "parameters": {"type": "object", "properties": {"text": schema}},
    }


@pytest.mark.parametrize(
    "tool",
    [
        tool_with(False, type="string", pattern=r"^\p{L}+$"),
        tool_with(True, type="string", pattern=r"^[0-9.]+$", format="email"),
        tool_with(True, type="integer", minimum=0, maximum=2**64 - 1),
    ],
)
def test_ordinary_schemas_are_served(ask, script, tool):
    script.reply = f"</think>{call(text=12)}"
    assert ask(tools=[tool]).calls in ([("edit", {"text": 12})], [("edit", {"text": "12"})])


def test_a_schema_that_cannot_be_enforced_is_refused(ask):
    with pytest.raises(REFUSED, match="cannot enforce `uniqueItems`"):
        ask(tools=[tool_with(True, type="array", uniqueItems=True)])


def test_both_parts_of_an_all_of_are_enforced(scripted, script):
    parts = [{"properties": {key: {"const": key}}, "required": [key]} for key in "ab"]
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"allOf": parts}}}
    script.reply = "</think>17.2"
    reply = chat(scripted, False, "?", response_format=wanted, temperature=0)
    assert json.loads(reply.text) == {"a": "a", "b": "b"}


@pytest.mark.parametrize("wish", [{"parallel_tool_calls": False}, {"tool_choice": "required"}])
def test_a_tool_is_not_strict_unless_it_says_so(scripted, script, wish):
    (tool := tool_with(None, type="array", uniqueItems=True)).pop("strict")
    script.reply = f"</think>{call(text=[1])}"
    assert chat(scripted, False, "?", [tool], **wish).calls == [("edit", {"text": [1]})]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", [chat, responses])
def test_with_a_format_and_tools_a_reply_is_one_or_the_other(scripted, script, api, streamed):
    named = {"name": "x", "schema": {"const": {"a": 1}}}
    wishes = {"parallel_tool_calls": False, "temperature": 0}
    if api is chat:
        wishes["response_format"] = {"type": "json_schema", "json_schema": named}
    else:
        wishes["text"] = {"format": {"type": "json_schema", **named}}
    ask = partial(api, scripted, streamed, "?", [EDIT])
    script.reply = f"</think>{call(n=1)}"
    assert ask(**wishes).calls == [("edit", {"n": 1})]
    script.reply = '</think>{"b": 2} or so'
    assert json.loads(ask(**wishes).text) == {"a": 1}


def test_a_call_in_the_reasoning_cannot_escape_its_schema(scripted, script):
    script.reply = f"Hm.{call(text='wrong')}"
    assert chat(scripted, False, "?", [tool_with(True, const="right")], temperature=0).calls == []


def test_one_call_at_most_if_asked(scripted, script):
    script.reply = f"</think>{call(n=1)}{call(n=2)}"
    assert len(chat(scripted, False, "?", [EDIT], parallel_tool_calls=False).calls) == 1


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("fault", [{"temperature": "hot"}, {"regex": "(", "top_k": -9}])
def test_no_error_shows_a_path(http, route, fault):
    reply = http.post(route, json=BODIES[route] | fault)
    assert reply.status_code == 400
    assert not any(path in reply.text for path in (sys.prefix, str(ROOT), ".py", ".cc"))


def test_a_waiting_stream_is_kept_alive_and_a_full_queue_says_when_to_retry(http, script):
    go_on, first_lines = threading.Event(), []
    script.reply = lambda _: go_on.wait(30) and "</think>Fine."

    def stream(route):
        with http.stream("POST", route, json=BODIES[route] | {"stream": True}) as reply:
            first_lines.append(next(lines := reply.iter_lines()))
            return "\n".join(lines)

    with ThreadPoolExecutor(5) as pool:
        streams = pool.map(stream, [*BODIES, CHAT])
        wait_until(lambda: len(first_lines) == 4, 25, "the keep-alives")
        pool.submit(stream, CHAT)  # takes the place that is kept for a health probe, if it is free
        wait_until(lambda: len(first_lines) == 5, 25, "the last place to be taken")
        refusals = [
            http.post(route, json=body | {"stream": way})
            for route, body in BODIES.items()
            for way in (False, True)
        ]
        go_on.set()
        finished = '"finish_reason":"stop"'
        ends = finished, "event: message_stop", "event: response.completed", finished
        for text, end in zip(streams, ends, strict=True):
            assert end in text
    assert set(first_lines[:4]) == {": keep-alive", "event: ping", "event: response.created"}
    assert {(it.status_code, it.headers["retry-after"]) for it in refusals} == {(503, "5")}


def test_idle_connections_make_room(scripted, http, script):
    psutil.Process(scripted.processes()[0].pid).rlimit(psutil.RLIMIT_NOFILE, (400, 400))
    idle = [socket.create_connection(("127.0.0.1", scripted.port), timeout=30) for _ in range(600)]
    assert http.post(CHAT, json=BODIES[CHAT]).status_code == 200
    assert idle[0].recv(1) == b""
    for each in idle:
        each.close()


def test_connect_needs_no_torch_and_states_the_limits(scripted, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    result = run_cli(
        "connect",
        "opencode",
        f"{scripted.url}/v1",
        GLM_SERVER_API_KEY=scripted.key,
        PYTHONPATH=str(tmp_path),
    )
    limits = json.loads(result.stdout)["provider"]["glm"]["models"]["glm-5"]["limit"]
    assert limits == {"context": CONTEXT, "output": 1024}
    assert scripted.key not in result.stdout
    assert_refused(run_cli("connect", "codex", scripted.url), "API key")


def test_streams_that_a_stop_cuts_end_with_an_error(scripted, http, script):
    """Last, since it ends the server."""
    script.reply = lambda _: time.sleep(60) or ""
    requests = [
        http.build_request("POST", route, json=body | {"stream": True})
        for route, body in BODIES.items()
    ]
    with ThreadPoolExecutor(3) as pool:
        streams = list(pool.map(lambda it: http.send(it, stream=True), requests))
    scripted.process.send_signal(signal.SIGTERM)
    for stream, end in zip(
        streams, ('data: {"error"', "event: error", "event: response.failed"), strict=True
    ):
        assert "The server stopped" in stream.read().decode().partition(end)[2]
    assert scripted.process.wait(30) == 0
