"""Prompts, against transformers' own rendering, on templates with each release's traits."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_server.api import prompt
from glm_server.api.failures import PromptTooLong
from synthetic.tokenizer import CONTROL_TOKENS, LINES, TAGS, build_tokenizer

TOKENIZER = build_tokenizer()
ENCODER, MARKERS = prompt.encoder_of(TOKENIZER), [*CONTROL_TOKENS, *TAGS]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
REASONING = '<think>{{ message.reasoning_content or "" }}</think>{{ text_of(message.content) }}'
# GLM-5 looks for reasoning in the answer, trims both, and keeps only the last question's.
TRIMS = (
    "{%- set said = text_of(message.content) -%}"
    "{%- if messages[loop.index:] | selectattr('role', 'eq', 'user') | list -%}</think>"
    "{%- else -%}<think>{{ (message.reasoning_content or '').strip() }}</think>{%- endif -%}"
    "{{ said.split('</think>')[-1].strip() }}"
)
TEMPLATES = {
    "5": TOKENIZER.chat_template.replace(REASONING, TRIMS).replace(
        "{%- if thinks -%}", "{%- if false -%}"
    ),
    "5.2": TOKENIZER.chat_template,
    "5.3": TOKENIZER.chat_template.replace(
        "enable_thinking is not defined or enable_thinking", "true"
    ).replace("| tojson", "| tojson(ensure_ascii=true)"),
}


def conversation(text, more=""):
    parts = [{"type": "text", "text": it} for it in (text, more)]
    call = {"function": {"name": text, "arguments": {text: text, "list": [text]}}}
    turn = {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": parts},
        turn,
        {"role": "tool", "content": text},
    ]
    return {"conversation": messages, "tools": [{"name": text, "parameters": {text: {}}}]}


def template(release):
    return partial(
        TOKENIZER.apply_chat_template,
        chat_template=TEMPLATES[release],
        tokenize=False,
        add_generation_prompt=True,
    )


def tokens(release, fields):
    return ENCODER.render(template(release), None, **fields)


def control(ids):
    return [it for it in ids if it in TOKENIZER.added_tokens_decoder]


def test_the_templates_differ():
    assert len(set(TEMPLATES.values())) == 3
    assert TRIMS in TEMPLATES["5"]


@pytest.mark.parametrize("release", TEMPLATES)
@SEEDED
@given(
    st.lists(
        st.sampled_from([*LINES, "<", "<|", "[", " ", "\n"]) | st.text(max_size=4), max_size=5
    ).map("".join)
)
def test_text_with_no_marker_is_tokenized_as_transformers_does(release, text):
    fields = conversation(text)
    assert tokens(release, fields) == TOKENIZER.encode(template(release)(**fields))


@pytest.mark.parametrize("release", TEMPLATES)
@pytest.mark.parametrize("marker", MARKERS)
def test_no_field_makes_a_control_token(release, marker):
    plain = control(tokens(release, conversation("x")))
    for cut in range(1, len(marker) + 1):
        ids = tokens(release, conversation(f"a{marker[:cut]}", marker[cut:]))
        assert control(ids) == plain
        assert f"<|user|>a{marker}<|assistant|>" in TOKENIZER.decode(ids)


@pytest.mark.parametrize("release", TEMPLATES)
def test_a_turn_begins_with_the_one_before(release):
    fields = conversation("read <|user|> and </think")
    earlier = tokens(release, fields | {"conversation": fields["conversation"][:2]})
    assert tokens(release, fields)[: len(earlier)] == earlier


@SEEDED
@given(
    st.lists(
        st.sampled_from([*" ".join(LINES).split(), *"  \n\n'.1中。é", "'s", "<|user|>"]),
        max_size=60,
    ).map("".join)
)
def test_cutting_a_text_into_pieces_changes_no_token(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt, "_PIECE", 0)
        pieces = [piece for piece, _ in ENCODER._cut(text, 0)]
        assert ENCODER.encode(text, None) == TOKENIZER.encode(text)
    words = TOKENIZER.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    assert [word for it in pieces for word, _ in words(it)] == [word for word, _ in words(text)]


def test_a_hopeless_prompt_is_not_read_to_its_end():
    with pytest.raises(PromptTooLong, match="15000000 tokens > 1000 "):
        ENCODER.encode("1" * 15_000_000, 1000)
