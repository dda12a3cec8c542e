"""Maps what clients ask of reasoning onto what the model's template can do."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

from glm_server.api.reply.thinking import END_THINK

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
# Claude Code opens its system prompt with this line, which differs in every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


@dataclass(frozen=True)
class Abilities:
    has_switch: bool
    efforts: tuple[str, ...]  # those that change the prompt, weakest first

    def effort_for(self, wanted: str | float | None) -> str | None:
        """The weakest that is at least `wanted`. None is the template's default: its strongest."""
        if isinstance(wanted, float | int):
            wanted = _EFFORTS[min(int(wanted * len(_EFFORTS)), len(_EFFORTS) - 1)]
        enough = _EFFORTS[_EFFORTS.index(wanted) :] if wanted in _EFFORTS else ()
        return next((effort for effort in self.efforts if effort in enough), None)


@functools.cache
def abilities_of(tokenizer: Any) -> Abilities:
    """Found by rendering, since templates differ between releases and between publishers."""

    def render(**variables: Any) -> str | None:
        question = [{"role": "user", "content": "?"}]
        try:
            return str(
                tokenizer.apply_chat_template(
                    question, tokenize=False, add_generation_prompt=True, **variables
                )
            )
        except Exception:  # a template may reject a value in any way; a real request reports it
            return None

    same_as_default = (None, render())
    efforts = tuple(e for e in _EFFORTS if render(reasoning_effort=e) not in same_as_default)
    return Abilities(render(enable_thinking=False) not in same_as_default, efforts)


def adapt(request: Any, abilities: Abilities) -> None:
    variables = dict(request.chat_template_kwargs or {})
    # These would reach transformers as arguments, and let a client run a template of its own.
    if forbidden := variables.keys() & {
        "chat_template",
        "tokenize",
        "tokenizer_kwargs",
        "return_dict",
        "return_tensors",
    }:
        raise ValueError(f"chat_template_kwargs.{min(forbidden)}: not supported by this server")
    wanted = variables.pop("reasoning_effort", request.reasoning_effort)
    thinks = variables.get("enable_thinking", variables.get("thinking"))
    if wanted == "none" and thinks is None:
        thinks = False
    if thinks is False and not abilities.has_switch:
        # It will think anyway: keep that short, and still part it from the answer.
        thinks, wanted = True, _EFFORTS[0]
    if thinks is not None:
        variables |= {"enable_thinking": thinks, "thinking": thinks}
    request.chat_template_kwargs = variables or None
    request.reasoning_effort = abilities.effort_for(wanted)
    for message in request.messages[: -1 if request.continue_final_message else None]:
        _part_inline_reasoning(message)
    for message in request.messages[:1]:
        if message.role == "system" and isinstance(message.content, str):
            message.content = _BILLING_LINE.sub("", message.content)
        elif message.role == "system" and message.content and hasattr(message.content[0], "text"):
            message.content[0].text = _BILLING_LINE.sub("", message.content[0].text)


def has_closed_reasoning(request: Any) -> bool:
    """Whether the client wrote the start of the model's turn, up to somewhere in its answer."""
    return bool(request.continue_final_message) and any(
        it.role == "assistant" and END_THINK in str(it.content) for it in request.messages[-1:]
    )


def _part_inline_reasoning(message: Any) -> None:
    """Some clients send it back in the answer, where the template would now take it for text."""
    if (
        message.role != "assistant"
        or message.reasoning_content
        or not isinstance(message.content, str)
    ):
        return
    if inline := re.match(r"(?s)\s*<think>(.*?)</think>", message.content):
        message.reasoning_content, message.content = inline[1], message.content[inline.end() :]
