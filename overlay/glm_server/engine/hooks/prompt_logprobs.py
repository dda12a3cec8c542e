"""The token ids that a reply lists beside its prompt's logprobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def keep_the_last_id(
    original: Callable[..., None], processor: Any, request: Any, values: Any
) -> None:
    """sglang replaces ids outside the vocabulary with 0, and counts its last id among those."""
    original(processor, request, values)
    if not processor._uses_scoring_positions(request):
        size = processor.model_config.vocab_size
        ids = request.origin_input_ids[request.logprob_start_len :]
        request.logprob.input_token_logprobs_idx = [it if it < size else 0 for it in ids]
