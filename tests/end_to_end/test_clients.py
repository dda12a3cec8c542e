"""The official clients, against the demo with no flags for chat."""

import json
import uuid

import anthropic
import openai
import pytest

from glm_server.demo.lines import (
    ARITHMETIC,
    CALL,
    DEMO_MODEL,
    GREETING,
    HELLO,
    REPORT,
    SHRUG,
    SUM,
    WEATHER,
    WEATHER_TOOL,
)
from tests.support.servers import assert_refused, run_cli

ARGUMENTS = {"city": "Paris"}


@pytest.fixture
def client(demo):
    return openai.OpenAI(base_url=f"{demo.url}/v1", api_key=demo.key, max_retries=0)


@pytest.fixture
def claude(demo):
    return anthropic.Anthropic(base_url=demo.url, api_key=demo.key, max_retries=0)


@pytest.fixture
def system():
    """Longer than a cache page, and new to the server."""
    return f"{uuid.uuid4().hex} " + "You are a helpful assistant. " * 30


def _question(**fields):
    return {"messages": [{"role": "user", "content": GREETING}], **fields}


def ask(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model="glm-5", messages=messages, **options).choices[0]


def test_a_tool_loop_by_chat_completions(client, system):
    def turn():
        tools = [{"type": "function", "function": WEATHER_TOOL}]
        with client.chat.completions.stream(
            model="glm-5", messages=messages, tools=tools, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    messages = [{"role": "system", "content": system}, {"role": "user", "content": WEATHER}]
    first = turn().choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", CALL.reasoning)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", ARGUMENTS)
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    second = turn()
    assert second.choices[0].message.content == REPORT.content
    assert second.usage.prompt_tokens_details.cached_tokens >= 256


def test_a_tool_loop_by_responses(client, system):
    def turn():
        tools = [{"type": "function", **WEATHER_TOOL}]
        with client.responses.stream(
            model="glm-5", instructions=system, input=items, tools=tools
        ) as stream:
            return stream.get_final_response()

    items = [{"role": "user", "content": WEATHER}]
    reasoning, call = turn().output
    assert reasoning.type == "reasoning"
    assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
    items += [
        reasoning,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"},
    ]
    second = turn()
    assert second.output_text == REPORT.content
    assert second.usage.input_tokens_details.cached_tokens >= 256


def test_a_tool_loop_by_anthropic_with_a_changing_billing_line(claude, system):
    def turn():
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={uuid.uuid4().hex[:5]};"
        blocks = [{"type": "text", "text": text} for text in (billing, system)]
        tool = {"name": "get_weather", "input_schema": WEATHER_TOOL["parameters"]}
        with claude.messages.stream(
            model="claude-x", max_tokens=200, system=blocks, messages=messages, tools=[tool]
        ) as stream:
            return stream.get_final_message()

    messages = [{"role": "user", "content": WEATHER}]
    first = turn()
    thinking, call = first.content
    assert (first.stop_reason, thinking.thinking, call.input) == (
        "tool_use",
        CALL.reasoning,
        ARGUMENTS,
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = turn()
    assert second.content[-1].text == REPORT.content
    assert second.usage.cache_read_input_tokens >= 192


@pytest.mark.parametrize(
    ("question", "reply"), [(GREETING, HELLO), (ARITHMETIC, SUM), ("Fix my build.", SHRUG)]
)
def test_reasoning_is_apart_from_the_answer(client, question, reply):
    choice = ask(client, question)
    assert (choice.message.reasoning_content, choice.message.content) == (
        reply.reasoning,
        reply.content,
    )
    assert choice.finish_reason == "stop"


def test_thinking_off_by_each_api(client, claude):
    message = ask(client, GREETING, reasoning_effort="none").message
    assert (message.reasoning_content, message.content) == (None, HELLO.content)
    response = client.responses.create(model="glm-5", input=GREETING, reasoning={"effort": "none"})
    assert (len(response.output), response.output_text) == (1, HELLO.content)
    question = [{"role": "user", "content": GREETING}]
    reply = claude.messages.create(
        model="x", max_tokens=99, messages=question, thinking={"type": "disabled"}
    )
    assert [block.text for block in reply.content] == [HELLO.content]


@pytest.mark.parametrize(
    ("effort", "rendered"), [("low", "High"), ("medium", "High"), ("max", "Max"), (None, "Max")]
)
def test_an_effort_reaches_the_template(http, effort, rendered):
    body = {"messages": [{"role": "user", "content": GREETING}], "reasoning_effort": effort}
    ids = http.post("/v1/tokenize", json=body).json()["tokens"]
    assert f"Effort: {rendered}" in http.post("/v1/detokenize", json={"tokens": ids}).json()["text"]


def test_output_follows_a_json_schema(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
    }
    wanted = {"name": "place", "schema": schema | {"additionalProperties": False}}
    message = ask(
        client,
        GREETING,
        response_format={"type": "json_schema", "json_schema": wanted},
        max_tokens=300,
    ).message
    assert message.reasoning_content == HELLO.reasoning
    assert json.loads(message.content)["city"] in ("Paris", "Rome")


def test_the_name_is_stable_and_the_files_sampling_is_the_default(client, demo):
    assert [model.id for model in client.models.list()] == ["glm-5"]
    assert demo.request("/v1/chat/completions", _question(max_tokens=1))["model"] == "glm-5"
    assert "{'temperature': 0.6, 'top_p': 0.8}" in demo.log


def bench_serve(demo, out, *arguments):
    sizes = ("--requests", 3, "--input-tokens", 70, "--output-tokens", 5, "--concurrency", 2)
    command = "bench", "serve", demo.url, *arguments, "--output-file", out, *sizes
    result = run_cli(*command, GLM_SERVER_API_KEY=demo.key)
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads(out.read_text().splitlines()[-1])
    assert figures["total_input_tokens"] == figures["cache_report"]["total_prompt_tokens"]
    cached = figures["cache_report"]["total_cached_tokens"]
    return figures["total_input_tokens"], cached, figures["total_output_tokens"]


@pytest.mark.slow
def test_bench_serve_never_hits_the_cache_by_accident(demo, tmp_path):
    for arguments in [DEMO_MODEL], [DEMO_MODEL], []:
        assert bench_serve(demo, tmp_path / "out", *arguments) == (3 * 70, 0, 3 * 5)


@pytest.mark.slow
def test_bench_serve_hits_the_cache_in_later_turns(demo, tmp_path):
    figures = bench_serve(demo, tmp_path / "out", "--turns", 3, "--turn-tokens", 64)
    assert figures == (3 * (70 + 134 + 198), 3 * (64 + 128), 9 * 5)


def test_check_passes_what_the_demo_knows_and_fails_retrieval(demo):
    result = run_cli(
        "check",
        f"{demo.url}/v1/",
        "--json",
        "--retrieval-tokens",
        2048,
        GLM_SERVER_API_KEY=demo.key,
    )
    checks = json.loads(result.stdout)["checks"]
    assert [check["status"] for check in checks] == ["ok", "ok", "fail"]
    assert "tokens back" in checks[2]["detail"]
    assert result.returncode == 1
    assert_refused(run_cli("check", demo.url), "API key")
