"""A minimal step loop: the logprob that the model gives each token of some prompts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from glm_server.model.decoder import Decoder
from glm_server.model.standalone.paged_cache import PagedCache
from glm_server.model.step import Step

_CHUNK, _DECODED = 512, 4


def logits_of(decoder: Decoder, ids: Tensor, step: Step, wanted: slice = slice(None)) -> Tensor:
    """A whole step, for a model with one stage."""
    assert decoder.head
    return decoder.head.logits(decoder.final_norm(decoder(decoder.embed(ids), step))[wanted])


def next_token_logprobs(
    decoder: Decoder, prompts: Sequence[Sequence[int]], decoded: int = _DECODED
) -> list[list[float]]:
    """The logprob of each token of each prompt, except the first.

    Prompts are prefilled in chunks. Their last `decoded` tokens run as batched decode steps.
    """
    assert decoder.head
    device, config = decoder.head.matrix.data.device, decoder.layers[0].config
    longest = max(map(len, prompts), default=0)
    cache = PagedCache(decoder, len(prompts), longest, decoder.head.dtype, device)
    logprobs: list[list[float]] = [[] for _ in prompts]
    for batch in _batches([len(prompt) - 1 for prompt in prompts], decoded):
        rows = [(request, at, *prompts[request][at : at + 2]) for request, at in batch]
        requests, positions, ids, following = torch.tensor(rows, device=device).T.contiguous()
        logits = logits_of(decoder, ids, cache.step(requests, positions))[:, : config.vocab_size]
        chosen = logits.float().log_softmax(1).gather(1, following[:, None])[:, 0]
        for (request, _), logprob in zip(batch, chosen.tolist(), strict=True):
            logprobs[request].append(logprob)
    return logprobs


def _batches(lengths: Sequence[int], decoded: int) -> list[list[tuple[int, int]]]:
    """The request and position of each token of each step."""
    prefill = [(request, at) for request, end in enumerate(lengths) for at in range(end - decoded)]
    chunks = [prefill[start : start + _CHUNK] for start in range(0, len(prefill), _CHUNK)]
    steps = (
        [(request, end - left) for request, end in enumerate(lengths) if end >= left]
        for left in range(decoded, 0, -1)
    )
    return [*chunks, *filter(None, steps)]
