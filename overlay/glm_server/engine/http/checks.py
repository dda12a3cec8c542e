"""Holds each request against `api/limits.py`, before sglang acts on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import HTTPException

from glm_server.api import limits


async def parse_body(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """sglang's validators take some fields' types for granted, and would answer 500."""
    try:
        return await stock(*args, **options)
    except (AttributeError, TypeError, LookupError) as error:
        raise HTTPException(400, f"a field of the request has the wrong type: {error}") from None


def expand(stock: Callable[[Any], None], request: Any) -> None:
    request.is_single = True  # sglang's clean-up reads this, even after a refusal
    try:
        limits.check_before_expansion(request)
        stock(request)
        if not request.is_single:  # a list of the wrong length fails here, not halfway through
            for index in range(request.batch_size):
                request[index]
    except (TypeError, IndexError, AssertionError) as error:
        raise ValueError(f"the request's fields do not fit together: {error}") from None


def validate(stock: Callable[..., None], manager: Any, request: Any, ids: Sequence[int]) -> None:
    if hasattr(request, "return_logprob"):  # stock refuses the other kind, embedding requests
        limits.check_sequence(request, ids, manager.model_config.vocab_size)
    stock(manager, request, ids)


def detokenize(stock: Callable[..., Any], serving: Any, request: Any, *rest: Any) -> Any:
    is_batch = request.tokens and isinstance(request.tokens[0], list)
    for ids in request.tokens if is_batch else [request.tokens]:
        limits.check_ids(ids, serving.tokenizer_manager.model_config.vocab_size)
    return stock(serving, request, *rest)
