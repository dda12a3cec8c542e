"""Has `api/prompt.py` make every prompt's tokens, on a thread other than the event loop's."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from glm_server.api.exchange import current
from glm_server.api.prompt import encoder_of
from glm_server.api.reply.thinking import END_THINK, THINK


def longest_prompt(manager: Any) -> int:
    """sglang keeps a few tokens of the context for itself."""
    return int(
        min(manager.max_req_input_len, manager.context_len - manager.num_reserved_tokens) - 1
    )


def _limit(manager: Any) -> int | None:
    exchange = current.get()
    is_free = manager.allow_auto_truncate or (exchange and exchange.only_counts)
    return None if is_free else longest_prompt(manager)


def render(
    _stock: Any, serving: Any, messages: list[Any], **options: Any
) -> tuple[list[int], None]:
    manager = serving.tokenizer_manager
    template = partial(
        manager.tokenizer.apply_chat_template,
        tokenize=False,
        add_generation_prompt=options["add_generation_prompt"],
    )
    fields = options["template_kwargs"] | {"conversation": messages, "tools": options["tools"]}
    return encoder_of(manager.tokenizer).render(template, _limit(manager), **fields), None


def append_prefix(_stock: Any, serving: Any, ids: list[int], prefix: str) -> list[int]:
    """The start of the model's own turn, which may therefore close its reasoning."""
    manager = serving.tokenizer_manager
    return ids + encoder_of(manager.tokenizer).encode(prefix, _limit(manager), (THINK, END_THINK))


async def raw_prompt(
    original: Callable[..., Awaitable[Any]], manager: Any, text: Any, *args: Any
) -> Any:
    if not isinstance(text, str):
        return await original(manager, text, *args)
    return await asyncio.to_thread(
        lambda: (encoder_of(manager.tokenizer).encode(text, _limit(manager)), None)
    )


async def tokenize_route(
    original: Callable[..., Coroutine], serving: Any, adapted: Any, request: Any, raw: Any
) -> Any:
    from sglang.srt.entrypoints.openai.protocol import TokenizeResponse

    if request.messages is not None:
        return await off_the_loop(original, serving, adapted, request, raw)
    manager, is_one = serving.tokenizer_manager, isinstance(request.prompt, str)
    texts = [request.prompt] if is_one else request.prompt
    tokens = await asyncio.to_thread(
        lambda: [encoder_of(manager.tokenizer).encode(it, None) for it in texts]
    )
    return TokenizeResponse.model_construct(
        tokens=tokens[0] if is_one else tokens,
        count=len(tokens[0]) if is_one else list(map(len, tokens)),
        max_model_len=manager.context_len,
    )


async def off_the_loop(original: Callable[..., Coroutine], *args: Any, **options: Any) -> Any:
    """For coroutines of sglang's that await nothing, and tokenize."""
    return await asyncio.to_thread(lambda: asyncio.run(original(*args, **options)))


async def prepare_ahead(
    original: Callable[..., Awaitable[Any]], serving: Any, request: Any, *args: Any
) -> Any:
    """Messages would tokenize on the event loop. It finds the work done, in `chat.prepare`."""
    chat = serving.openai_serving_chat
    if not chat._validate_request(request):
        try:
            request.__dict__["prepared"] = await asyncio.to_thread(
                chat._process_messages, request, False
            )
        except ValueError as error:
            return serving._error_response(400, "invalid_request_error", str(error))
    return await original(serving, request, *args)
