"""Holds each request against `api/limits.py`, before sglang acts on it."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import HTTPException
from sglang.srt.runtime_context import get_schedule

from glm_server.api import limits
from glm_server.api.exchange import Exchange, current
from glm_server.api.failures import QUEUE_IS_FULL, Failure, PromptTooLong
from glm_server.api.repair.body import Repaired
from glm_server.api.usage import current_tally
from glm_server.engine.http import request_ids
from glm_server.engine.http.tokenizing import longest_prompt


async def parse_body(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """sglang's validators take some fields' types for granted, and would answer 500."""
    try:
        values, errors = await original(*args, **options)
    except (AttributeError, TypeError, LookupError) as error:
        raise HTTPException(400, f"a field of the request has the wrong type: {error}") from None
    # Each error repeats its input, which may be megabytes.
    return values, [{key: it[key] for key in ("type", "loc", "msg")} for it in errors[:8]]


def expand(original: Callable[[Any], None], request: Any) -> None:
    request.is_single = True  # sglang's clean-up reads this, even after a refusal
    try:
        sequences = limits.check_before_expansion(request)
        is_named = request.rid is not None
        original(request)
        if exchange := current.get():
            exchange.sequences = sequences
            if is_named:
                request_ids.replace_ids(request, exchange)
        if not request.is_single:  # a list of the wrong length fails here, not halfway through
            for index in range(request.batch_size):
                request[index]
    except (TypeError, IndexError, AssertionError) as error:
        raise ValueError(f"the request's fields do not fit together: {error}") from None


def validate(original: Callable[..., None], manager: Any, request: Any, ids: Sequence[int]) -> None:
    if not hasattr(request, "return_logprob"):  # an embedding request, which sglang refuses
        return original(manager, request, ids)
    if len(ids) > longest_prompt(manager) and not manager.allow_auto_truncate:
        raise PromptTooLong(len(ids), longest_prompt(manager))
    sampling = request.sampling_params = dict(request.sampling_params)  # a batch shares one
    exchange = current.get()
    left = max(manager.context_len - manager.num_reserved_tokens - len(ids), 0)
    wanted = sampling.get("max_new_tokens")
    if is_held := type(wanted) is int and wanted > left:
        sampling["max_new_tokens"] = left
    if sampling.get("sampling_seed") == -1:  # what llama-server's clients send for none
        del sampling["sampling_seed"]
    limits.check_sequence(request, ids, manager.model_config.vocab_size)
    limits.hold_logprobs(request, len(ids), exchange.sequences if exchange else 1, is_held)
    limits.make_schemas_enforceable(sampling)
    original(manager, request, ids)
    if exchange:
        _check_queue(manager)
        budget = exchange.request.thinking_budget
        if budget is not None and request.require_reasoning and budget < (wanted or left):
            sampling["custom_params"] = (sampling.get("custom_params") or {}) | {
                "thinking_budget": budget
            }
        exchange.is_held_to_context = is_held
        exchange.submitted.set()


def _check_queue(manager: Any) -> None:
    """The scheduler checks too, but only between steps, which a stream's status cannot wait for."""
    schedule = get_schedule()
    room = schedule.max_running_requests + schedule.max_queued_requests
    if len(manager.rid_to_state) > room + 1:  # the one more may be a health probe
        raise ValueError(QUEUE_IS_FULL)


async def generate(
    original: Callable[..., AsyncGenerator], manager: Any, obj: Any, *args: Any, **options: Any
) -> AsyncIterator[Any]:
    """Tells the relay how it went, before each route puts that into words of its own."""
    exchange = current.get() or Exchange("", Repaired(b""))
    try:
        async with aclosing(original(manager, obj, *args, **options)) as outputs:
            async for output in outputs:
                finish = (
                    output["meta_info"].get("finish_reason") if isinstance(output, dict) else None
                ) or {}
                if finish.get("type") == "abort" and finish.get("status_code"):
                    exchange.failure = Failure.saying(finish["status_code"], finish.get("message"))
                exchange.has_output, exchange.finish = True, dict(finish)
                if tally := current_tally.get():
                    tally.note(output, getattr(obj, "parallel_sample_num", 1))
                request_ids.restore_ids(output, exchange)
                yield output
    except ValueError as error:
        exchange.failure = Failure.saying(400, error)
        raise
    except HTTPException as error:
        exchange.failure = Failure.saying(error.status_code, error.detail)
        raise


def start_request(original: Callable[..., None], manager: Any, obj: Any, *args: Any) -> None:
    """A whole reply's first token never reaches `generate`, so the request's state reports it."""
    original(manager, obj, *args)
    if tally := current_tally.get():
        for rid in [obj.rid] if isinstance(obj.rid, str) else obj.rid:
            tally.clocks.append(manager.rid_to_state[rid].time_stats)


async def send(original: Callable[..., Awaitable[None]], manager: Any, request: Any) -> None:
    """The `n` choices of a prompt share their options. Each gets the next seed."""
    if (shared := request.sampling_params).sampling_seed is not None:
        request.sampling_params = copy.copy(shared)
        shared.sampling_seed += 1
    await original(manager, request)


def detokenize(original: Callable[..., Any], serving: Any, request: Any, *rest: Any) -> Any:
    is_batch = request.tokens and isinstance(request.tokens[0], list)
    for ids in request.tokens if is_batch else [request.tokens]:
        limits.check_ids(ids, serving.tokenizer_manager.model_config.vocab_size)
    return original(serving, request, *rest)
