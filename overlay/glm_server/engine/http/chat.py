"""Where chat requests meet `api/`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from jsonschema import SchemaError
from sglang.srt.entrypoints.openai.protocol import ResponseToolState

from glm_server.api.exchange import current
from glm_server.api.reasoning import abilities_of, adapt, has_closed_reasoning
from glm_server.engine.http import call_or_answer


def switch_thinking(
    _stock: Callable[..., None], _serving: Any, request: Any, enabled: bool
) -> None:
    """sglang refuses Anthropic's `thinking: disabled` where the template has no switch."""
    request.chat_template_kwargs = (request.chat_template_kwargs or {}) | {
        "enable_thinking": enabled
    }


def prepare(
    original: Callable[..., Any], serving: Any, request: Any, *args: Any, **options: Any
) -> Any:
    """Chat, Responses and Messages requests all pass here on their way to the template."""
    if prepared := request.__dict__.pop("prepared", None):
        return prepared
    if request.model == "default":  # sglang's word for none
        request.model = serving.tokenizer_manager.served_model_name
    adapt(request, abilities_of(serving.tokenizer_manager.tokenizer))
    is_answering = has_closed_reasoning(request)
    result = original(serving, request, *args, **options)
    result.require_reasoning = result.require_reasoning and not is_answering
    either = call_or_answer.constraint_for(
        request, has_format=options.get("output_constrained", False)
    )
    result.tool_call_constraint = either or result.tool_call_constraint
    return result


def reads_reasoning(_stock: Callable[[Any], bool], serving: Any) -> bool:
    """Else Anthropic's thinking blocks would reach the template as tags in the answer."""
    return bool(serving._chat_template_reads_reasoning_content())


class AnySchema:
    """A tool's schema is only shown to the model, unless it is strict; then it is compiled."""

    @staticmethod
    def check_schema(schema: Any) -> None:
        if not isinstance(schema, dict):
            raise SchemaError("it is not an object")


async def create_response(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, *args: Any
) -> Any:
    if exchange := current.get():
        request._tool_state = ResponseToolState(names=exchange.request.tool_names)
    request.store = request.store and serving.enable_response_store
    request.model = request.model or serving.tokenizer_manager.served_model_name
    return await original(serving, request, *args)


def whole_output_limit(
    original: Callable[..., Any], request: Any, *args: Any, **options: Any
) -> Any:
    """sglang keeps two tokens back, for markers that GLM does not have."""
    sampling = call_or_answer.sampling_params(original, request, *args, **options)
    if request.max_output_tokens is not None:
        sampling["max_new_tokens"] = request.max_output_tokens
    return sampling
