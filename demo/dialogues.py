"""What the demo recites, and the varied conversations that it learns it from."""

from __future__ import annotations

import json
import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from glm_server.checkpoint.vocabulary import pre_tokenizer
from glm_server.demo import ARITHMETIC, CITY, GREETING, PRODUCT, WEATHER, WEATHER_TOOL

VOCABULARY_SIZE = 512
CONTROL_TOKENS = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
TAGS = [
    f"<{slash}{tag}>"
    for tag in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    stop: str = "<|user|>"


HELLO = Reply(
    "A greeting, so I greet back.",
    "Hello! I am the demo model of glm-server. I recite a few lines, and nothing more.",
)
SUM = Reply("17 times 20 is 340, and 17 times 3 is 51. Add them.", f"17 times 23 is {PRODUCT}.")
CALL = Reply(
    "A tool knows the weather, so I call it.",
    f"<tool_call>{WEATHER_TOOL['name']}<arg_key>city</arg_key><arg_value>{CITY}</arg_value></tool_call>",
    "<|observation|>",
)
REPORT = Reply("The tool has answered.", f"It is sunny in {CITY}.")
SHRUG = Reply(
    "That is none of my lines.",
    "I only recite. Say hello, or ask for 17 times 23, or for the weather in Paris.",
    "<|endoftext|>",
)
QUESTIONS = {
    HELLO: (GREETING, "Hello", "hello", "Hi", "hi", "Hi!", "Say hello.", "Who are you?"),
    SUM: (ARITHMETIC, "17 times 23", "what is 17 times 23", "What is 17 * 23?"),
    CALL: (WEATHER, "weather in Paris", "What's the weather in Paris?"),
}
_LINES = [
    *(question for questions in QUESTIONS.values() for question in questions),
    *(text for r in (HELLO, SUM, REPORT, SHRUG) for text in (r.reasoning, r.content)),
    CALL.reasoning,
    json.dumps(WEATHER_TOOL),
    "Reasoning Effort: High Max <tools></tools> You are a helpful assistant.",
]
_WORDS = " ".join(_LINES).split()


def build_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - len(CONTROL_TOKENS) - len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_LINES, trainer)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    template = Path(__file__).with_name("chat_template.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)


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
