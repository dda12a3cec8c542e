"""One conversation in each of the three APIs, through the official clients, whole or streamed."""

import json
from dataclasses import dataclass

import anthropic
import openai


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list
    reason: str


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)


def chat(server, streamed, text, /, tools=(), most=500, stop=None, **extra):
    request = {
        "model": "glm-5",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": most,
    }
    request |= {
        "tools": [{"type": "function", "function": it} for it in tools] or None,
        "stop": stop,
    }
    reply = openai_client(server).chat.completions.create(
        **request, stream=streamed, extra_body=extra
    )
    choices = [chunk.choices[0] for chunk in reply if chunk.choices] if streamed else reply.choices
    parts, calls = [it.delta if streamed else it.message for it in choices], {}
    for call in (call for part in parts for call in part.tool_calls or ()):
        calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    return Reply(
        "".join(getattr(it, "reasoning_content", None) or "" for it in parts),
        "".join(it.content or "" for it in parts),
        [(name, _loaded(arguments)) for name, arguments in calls.values()],
        choices[-1].finish_reason,
    )


def messages(server, streamed, text, /, tools=(), most=500, stop=None, **extra):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, timeout=99)
    request = {
        "model": "glm-5",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": most,
    }
    request["tools"] = [
        {"name": it["name"], "input_schema": it["parameters"], "strict": it.get("strict", False)}
        for it in tools
    ]
    request |= {"stop_sequences": stop, "extra_body": extra}
    if streamed:
        with client.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**request)
    return Reply(
        "".join(it.thinking for it in reply.content if it.type == "thinking"),
        "".join(it.text for it in reply.content if it.type == "text"),
        [(it.name, it.input) for it in reply.content if it.type == "tool_use"],
        f"{reply.stop_reason} {reply.stop_sequence or ''}".strip(),
    )


def responses(server, streamed, text, /, tools=(), most=500, stop=None, **extra):
    request = {"model": "glm-5", "input": text, "max_output_tokens": most, "stream": streamed}
    request["tools"] = [{"type": "function", **it} for it in tools]
    reply = openai_client(server).responses.create(**request, extra_body=extra | {"stop": stop})
    reply = [*reply][-1].response if streamed else reply
    calls = [it for it in reply.output if it.type == "function_call"]
    return Reply(
        "".join(part.text for it in reply.output if it.type == "reasoning" for part in it.content),
        reply.output_text,
        [
            (
                (it.namespace, it.name) if getattr(it, "namespace", None) else it.name,
                _loaded(it.arguments),
            )
            for it in calls
        ],
        reply.status,
    )


def _loaded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None
