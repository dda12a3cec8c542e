"""Prefills a seeded prompt's last page in a step of its own, so that the reply is repeatable.

A repeat of the request finds all earlier pages in the prefix cache, and prefills only the last.
Doing the same in the first run gives both the same kernels, and so the same rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glm_server.planning.geometry import PAGE


def add_prompt(
    original: Callable[..., Any], adder: Any, request: Any, has_chunked_req: bool, **options: Any
) -> Any:
    # sglang allows only one partly prefilled prompt at a time.
    if not (adder.can_run_list or has_chunked_req):
        _end_chunk_at_last_page(adder, request, request.prefix_len + request.host_hit_length)
    return original(adder, request, has_chunked_req, **options)


def continue_prompt(original: Callable[..., Any], adder: Any, request: Any) -> Any:
    _end_chunk_at_last_page(adder, request, request.prefix_len)
    return original(adder, request)


def _end_chunk_at_last_page(adder: Any, request: Any, cached: int) -> None:
    if request.sampling_params.sampling_seed is not None and adder.rem_chunk_tokens is not None:
        before_last_page = (len(request.origin_input_ids) - 1) // PAGE * PAGE - cached
        if before_last_page >= PAGE:
            adder.rem_chunk_tokens = min(adder.rem_chunk_tokens, before_last_page)
