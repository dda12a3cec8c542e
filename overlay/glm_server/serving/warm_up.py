"""The warm-up requests. On a GPU they run every kernel, so no client waits for a compilation.

A kernel is compiled when it first runs, which stalls all requests for seconds. Its variant depends
on the tokens in a step, the requests in a batch, the context's length and the sampling options.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from glm_server.checkpoint.quant_types import round_up
from glm_server.planning.budget import EXCHANGED_TOKENS, SCORED_TOKENS
from glm_server.planning.geometry import PAGE
from glm_server.planning.kernel_memory import top_k_segment

_MOST_SEQUENCES = 256  # in one request
_SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 40}
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 1, "top_p": 1, "top_k": -1},
    {"temperature": 1, "top_p": 0.9, "top_k": -1},
    _SAMPLED | {"min_p": 0.1, "sampling_seed": 0},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"logit_bias": {"0": 1}, "min_new_tokens": 2},
    {"regex": "[a-z]{8}", "ignore_eos": False},
)


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    is_optional: bool = False  # sglang's flags can turn its feature off


@dataclass(frozen=True)
class WarmUp:
    chunk: int
    running_requests: int
    topk: int
    compiles: bool

    def requests(self, status: Mapping[str, Any]) -> list[Request]:
        """`status` is the reply from /status, since the pool may be smaller than planned."""
        # Sampled, because flashinfer compiles its sampler on first use.
        first = Request(_body([0] * 8, 4, _SAMPLED))
        if not self.compiles:
            return [first]
        pool = status["cache_tokens"]
        limits = _Limits(
            max(status["longest_prompt"] - 1, 1),
            pool,
            min(self.running_requests, status["most_waiting"] or _MOST_SEQUENCES, _MOST_SEQUENCES),
        )
        draw = _Prompts()
        return [
            first,
            *self._prefills(limits, draw),
            *self._long_context(limits, draw),
            *self._batches(limits, draw),
            *self._samplings(limits, draw),
        ]

    def _prefills(self, limits: _Limits, draw: _Prompts) -> Iterator[Request]:
        """A prefill of each size that has its own tiles. A large one may take several prompts."""
        most = min(self.chunk, limits.prompt * limits.sequences, max(limits.pool - PAGE, 1))
        for tokens in _one_for_each_power_of_2(most):
            whole, rest = divmod(tokens, limits.prompt)
            lengths = [limits.prompt] * whole + [rest] * (rest > 0)
            body = _body([draw(length) for length in lengths], 1)
            if tokens <= 2 * SCORED_TOKENS:  # logprobs make the LM head run on this many rows too
                body |= {"return_logprob": True, "logprob_start_len": 0}
            yield Request(body)

    def _long_context(self, limits: _Limits, draw: _Prompts) -> Iterator[Request]:
        """Prefills after a prefix so long that top-k and cache shards use other kernels."""
        prefix = draw(round_up(top_k_segment(self.topk), PAGE))
        room = min(limits.prompt - len(prefix), self.chunk)
        if room > 0:
            yield Request(_body(prefix, 1))
            for tokens in sorted({min(n, room) for n in (1, 9, PAGE + 9, EXCHANGED_TOKENS)}):
                yield Request(_body(prefix + draw(tokens), 1))

    def _batches(self, limits: _Limits, draw: _Prompts) -> Iterator[Request]:
        """Batches that shrink as their requests finish, to run both padded and unpadded sizes."""
        for count in sorted({min(1 << n, limits.sequences) for n in range(9)}):
            length = min(PAGE - 1, EXCHANGED_TOKENS // count + 1, limits.prompt)
            body = _body([draw(length) for _ in range(count)], 0)
            new_tokens = [min(2 + n, 6) for n in range(count)]
            samplings = [_sampling(n, _SAMPLED) for n in new_tokens]
            yield Request(body | {"sampling_params": samplings})

    def _samplings(self, limits: _Limits, draw: _Prompts) -> Iterator[Request]:
        scored = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [0]}
        for count in sorted({1, min(2, limits.sequences)}):
            prompts = [draw(4) for _ in range(count)]
            yield Request(_body(prompts, 3) | scored | {"logprob_start_len": 0}, is_optional=True)
            for sampling in _SAMPLINGS:
                yield Request(_body(prompts, 3, sampling), is_optional=True)


@dataclass(frozen=True)
class _Limits:
    prompt: int
    pool: int
    sequences: int


class _Prompts:
    """Random prompts of byte tokens, which every vocabulary has. No two share a cached page."""

    def __init__(self) -> None:
        self._random = random.Random(0)

    def __call__(self, length: int) -> list[int]:
        return self._random.choices(range(256), k=length)


def _one_for_each_power_of_2(most: int) -> list[int]:
    """The smallest count that rounds up to each power of 2, up to `most`, and `most` itself."""
    return sorted({1, most, *((1 << n) + 1 for n in range((most - 1).bit_length()))})


def _sampling(new_tokens: int, options: Mapping[str, Any]) -> dict[str, Any]:
    return {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0, **options}


def _body(ids: list, new_tokens: int, options: Mapping[str, Any] = {}) -> dict[str, Any]:
    return {"input_ids": ids, "sampling_params": _sampling(new_tokens, options)}
