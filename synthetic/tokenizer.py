"""A small tokenizer with the markers of GLM's, trained on the demo's lines."""

from __future__ import annotations

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from glm_server.checkpoint.gguf.vocabulary import pre_tokenizer
from glm_server.demo.lines import (
    CALL,
    HELLO,
    QUESTIONS,
    REPORT,
    SHRUG,
    SUM,
    WEATHER_TOOL,
)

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
LINES = [
    *(question for questions in QUESTIONS.values() for question in questions),
    *(text for r in (HELLO, SUM, REPORT, SHRUG) for text in (r.reasoning, r.content)),
    CALL.reasoning,
    json.dumps(WEATHER_TOOL),
    "Reasoning Effort: High Max <tools></tools> You are a helpful assistant.",
]


def build_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - len(CONTROL_TOKENS) - len(TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(LINES, trainer)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    template = Path(__file__).with_name("chat_template.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
