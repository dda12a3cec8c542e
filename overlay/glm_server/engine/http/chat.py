"""Where chat requests meet `api/`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glm_server.api.reasoning import abilities_of, adapt


def switch_thinking(
    _stock: Callable[..., None], _serving: Any, request: Any, enabled: bool
) -> None:
    """Stock refuses Anthropic's `thinking: disabled` where the template has no switch."""
    request.chat_template_kwargs = (request.chat_template_kwargs or {}) | {
        "enable_thinking": enabled
    }


def prepare(
    stock: Callable[..., Any], serving: Any, request: Any, *args: Any, **options: Any
) -> Any:
    """Chat, Responses and Messages requests all pass here on their way to the template."""
    if request.model == "default":  # sglang's word for none
        request.model = serving.tokenizer_manager.served_model_name
    adapt(request, abilities_of(serving.tokenizer_manager.tokenizer))
    return stock(serving, request, *args, **options)
