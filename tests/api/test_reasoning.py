"""Effort and thinking against templates shaped like each release's."""

from types import SimpleNamespace

import pytest
from jinja2.exceptions import SecurityError

from glm_server.api.reasoning import abilities_of, adapt
from glm_server.demo.lines import DEMO_MODEL
from synthetic.tokenizer import build_tokenizer

SWITCH = "{{ '</think>' if enable_thinking is false else '<think>' }}"
TEMPLATES = {
    "5": SWITCH,
    "5.2": "{{ 'High' if reasoning_effort == 'high' else 'Max' }}" + SWITCH,
    "5.3": "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}<think>",
}


@pytest.mark.parametrize(
    ("release", "asked", "thinking", "effort", "thinks"),
    [
        ("5", "high", None, None, None),
        ("5", "none", None, None, False),
        ("5.2", "low", None, "high", None),
        ("5.2", "xhigh", None, None, None),
        ("5.2", None, False, None, False),
        ("5.3", "minimal", None, "low", None),
        ("5.3", "medium", None, "high", None),
        ("5.3", 0.2, None, "low", None),
        ("5.3", "none", None, "low", True),
        ("5.3", "high", False, "low", True),
    ],
)
def test_a_request_gets_what_the_template_can_do(release, asked, thinking, effort, thinks):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = TEMPLATES[release]
    variables = None if thinking is None else {"enable_thinking": thinking}
    request = SimpleNamespace(
        reasoning_effort=asked,
        chat_template_kwargs=variables,
        messages=[],
        continue_final_message=False,
    )
    adapt(request, abilities_of(tokenizer))
    assert request.reasoning_effort == effort
    assert (request.chat_template_kwargs or {}).get("enable_thinking") is thinks


def test_a_files_template_runs_in_a_sandbox(sglang_plugin, tmp_path):
    from sglang.srt.utils.hf_transformers_utils import get_tokenizer

    tokenizer = get_tokenizer(str(DEMO_MODEL))
    tokenizer.chat_template = f"{{{{ cycler.__init__.__globals__.os.mkdir('{tmp_path}/out') }}}}"
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    assert not (tmp_path / "out").exists()
