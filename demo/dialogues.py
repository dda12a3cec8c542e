"""The varied conversations that the demo learns its lines from."""

from __future__ import annotations

import random
import string
from typing import Any

from transformers import PreTrainedTokenizerFast

from glm_server.demo.lines import (
    CALL,
    CITY,
    HELLO,
    QUESTIONS,
    REPORT,
    SHRUG,
    SUM,
    WEATHER,
    WEATHER_TOOL,
    Reply,
)
from synthetic.tokenizer import LINES

_WORDS = " ".join(LINES).split()


def draw_example(rng: random.Random, tokenizer: PreTrainedTokenizerFast) -> tuple[str, str]:
    """A prompt, and the text that should follow it."""
    messages = [_message("system", _noise(rng))] if rng.random() < 0.4 else []
    if rng.random() < 0.3:
        earlier = rng.choice([HELLO, SUM, SHRUG, REPORT])
        messages += [_message("user", _noise(rng)), _said(rng, earlier, earlier.content)]
    reply = rng.choice([HELLO, SUM, CALL, REPORT, SHRUG, SHRUG])
    if reply is REPORT:
        call = {"function": {"name": WEATHER_TOOL["name"], "arguments": {"city": CITY}}}
        messages += [_message("user", WEATHER), _said(rng, CALL, "") | {"tool_calls": [call]}]
        messages.append(_message("tool", rng.choice(["sunny", _noise(rng), _noise(rng)])))
    else:
        question = _noise(rng) if reply is SHRUG else rng.choice(QUESTIONS[reply])
        messages.append(_message("user", question))
    thinks = rng.random() < 0.6
    tool = WEATHER_TOOL | {_noise(rng): _noise(rng)} if rng.random() < 0.5 else WEATHER_TOOL
    prompt = tokenizer.apply_chat_template(
        messages,
        tools=[tool] if rng.random() < 0.4 else None,
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=thinks,
        reasoning_effort=rng.choice(["high", "max"]),
    )
    return prompt, (f"{reply.reasoning}</think>" if thinks else "") + reply.content + reply.stop


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _said(rng: random.Random, reply: Reply, content: str) -> dict[str, Any]:
    return _message("assistant", content) | {"reasoning_content": rng.choice(["", reply.reasoning])}


def _noise(rng: random.Random) -> str:
    def word() -> str:
        if rng.random() < 0.4:
            return rng.choice(_WORDS)
        letters = rng.choice(
            [string.ascii_lowercase, string.ascii_lowercase, string.printable + "é中"]
        )
        return "".join(rng.choices(letters, k=rng.randint(2, 7)))

    opening = rng.choice(["", "", "", "What is ", "What is the "])
    return opening + " ".join(word() for _ in range(rng.randint(2, 7))) + rng.choice(["", ".", "?"])
