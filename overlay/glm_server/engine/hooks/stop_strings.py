"""Matches stop strings in the answer only. sglang would match them in the reasoning too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glm_server.api.reply.thinking import END_THINK


def _answer_tokens(request: Any) -> int:
    if not request.require_reasoning:
        return len(request.output_ids)
    return len(request.output_ids) - request.reasoning_tokens if request._is_reasoning_over else 0


def stop_only_in_answer(original: Callable[..., bool], request: Any, *args: Any) -> bool:
    """Skips sglang's two searches for a stop string until the answer has begun."""
    return _answer_tokens(request) > 0 and original(request, *args)


def tail_of_answer(original: Callable[..., int], request: Any, new_tokens: int) -> int:
    """Keeps the window of tokens that sglang searches from reaching back into the reasoning."""
    return min(original(request, new_tokens), max(_answer_tokens(request), 1))


def trim_only_answer(
    original: Callable[..., Any],
    detokenizer: Any,
    output: Any,
    finish: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Cuts at the stop string's first match in the answer, and never at one in the reasoning."""
    if isinstance(output, str) and finish and isinstance(stop := finish.get("matched"), str):
        reasoning, end, answer = output.partition(END_THINK)
        if stop in answer:
            return reasoning + end + original(detokenizer, answer, finish, *args, **options)
    return original(detokenizer, output, finish, *args, **options)
