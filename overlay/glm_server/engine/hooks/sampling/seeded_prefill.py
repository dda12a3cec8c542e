"""Gives a seeded prompt's last page a step of its own.

A repeat finds all the pages before it in the prefix cache. The last is then computed by the same
kernels in both runs, and so rounds alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glm_server.planning.geometry import PAGE


def add_prompt(
    original: Callable[..., Any], adder: Any, request: Any, has_chunked_req: bool, **options: Any
) -> Any:
    if not (adder.can_run_list or has_chunked_req):  # only one prompt at a time may be unfinished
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
