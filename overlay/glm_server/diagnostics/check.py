"""Evidence that a running server's weights, template, parsers and sparse attention all work."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

from glm_server.demo import lines as demo
from glm_server.diagnostics.finding import Finding
from glm_server.serving.client import Client, RequestFailed, served_model

_TIMEOUT = 900
_SELFTEST = "run `glm-server selftest`"


def check_server(client: Client, haystack_tokens: int) -> Iterator[Finding]:
    context = served_model(client)[1]
    yield known_answer(client)
    yield tool_call(client)
    tokens = min(haystack_tokens, (context - _answer_tokens(context)) * 9 // 10)
    remedy = (
        f"check the index sharing in `glm-server inspect`, and {_SELFTEST}; the demo fails this"
    )
    yield _attempt("retrieval", remedy, lambda: _retrieval(client, tokens))


def known_answer(client: Client) -> Finding:
    def ask() -> tuple[bool, str]:
        answer = _ask(client, demo.ARITHMETIC)["choices"][0]["message"]["content"] or ""
        return demo.PRODUCT in answer, f"{demo.ARITHMETIC} {_brief(answer)}"

    return _attempt("known answer", f"pull the model again, and {_SELFTEST}", ask)


def tool_call(client: Client) -> Finding:
    remedy = "check the chat template; --chat-template overrides it"
    return _attempt("tool call", remedy, lambda: _ask_for_weather(client))


def _attempt(name: str, remedy: str, attempt: Callable[[], tuple[bool, str]]) -> Finding:
    try:
        passed, detail = attempt()
    except RequestFailed as error:
        return Finding(name, "fail", str(error), "read the server's log")
    return Finding(name, "ok", detail) if passed else Finding(name, "fail", detail, remedy)


def _answer_tokens(context: int) -> int:
    return min(4096, context // 2)


def _ask(client: Client, question: str, **fields: Any) -> Any:
    messages = [{"role": "user", "content": question}]
    most = _answer_tokens(served_model(client)[1])
    body = {"messages": messages, "max_tokens": most, "reasoning_effort": "low", **fields}
    return client.request("/v1/chat/completions", body, timeout=_TIMEOUT)


def _brief(answer: object) -> str:
    return json.dumps(" ".join(str(answer).split())[:100])


def _ask_for_weather(client: Client) -> tuple[bool, str]:
    tools = [{"type": "function", "function": demo.WEATHER_TOOL}]
    message = _ask(client, demo.WEATHER, tools=tools)["choices"][0]["message"]
    if not message.get("tool_calls"):
        return False, f"no call, but {_brief(message['content'])}"
    call = message["tool_calls"][0]["function"]
    passed = call["name"] == demo.WEATHER_TOOL["name"] and demo.CITY in call["arguments"]
    return passed, f"{call['name']} {call['arguments']}"


def _retrieval(client: Client, tokens: int) -> tuple[bool, str]:
    """Every line looks like the one asked for, so only a working indexer finds it."""
    rng = random.Random()  # unseeded, so that the prefix cache cannot hold this text
    codes = [rng.randrange(100_000, 1_000_000) for _ in range(max(tokens // 8, 100))]
    lines = [f"Locker {number} opens with {code}.\n" for number, code in enumerate(codes)]
    sample = client.request("/v1/tokenize", {"prompt": "".join(lines[-100:])}, timeout=60)
    lines = lines[: max(tokens * 100 // len(sample["tokens"]), 10)]
    wanted = len(lines) // 5
    reply = _ask(client, f"{''.join(lines)}\nWhich code opens locker {wanted}?")
    answer, length = (
        reply["choices"][0]["message"]["content"] or "",
        reply["usage"]["prompt_tokens"],
    )
    detail = f"{codes[wanted]}, about {length * 4 // 5:,} tokens back: {_brief(answer)}"
    return str(codes[wanted]) in answer, detail
