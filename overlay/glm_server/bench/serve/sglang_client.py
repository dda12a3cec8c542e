"""sglang's serving benchmark, on prompts that no cache has seen: TURNS TURN_TOKENS [FLAGS]"""

from __future__ import annotations

import asyncio
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import requests
from sglang.benchmark import serving
from sglang.benchmark.datasets.common import DatasetRow, compute_random_lens

_BYTE_TOKENS = range(256)  # GLM's vocabularies start with them
_FRESH = random.SystemRandom()  # the benchmark seeds the usual one


@dataclass(frozen=True)
class _ServersTokenizer:
    """With no MODEL, the server counts the tokens of its replies."""

    url: str

    def encode(self, text: str, **_: Any) -> list[int]:
        if not text:
            return []
        body = {"prompt": text, "content": text}  # our field, and llama-server's
        reply = requests.post(f"{self.url}/tokenize", json=body, headers=serving.get_auth_headers())
        reply.raise_for_status()
        return list(reply.json()["tokens"])


class _FreshPrompts:
    """Takes the place of the `random-ids` dataset, whose text has more tokens than were asked."""

    def __init__(self, turns: int, turn_tokens: int) -> None:
        self._turns, self._turn_tokens = turns, turn_tokens
        self._original_rows, self._original_send = (
            serving.get_dataset,
            serving.ASYNC_REQUEST_FUNCS["vllm"],
        )
        self._tokens: Sequence[int] = _BYTE_TOKENS
        self._sent = itertools.count()
        self._conversations: dict[tuple[int, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    def _ids(self, count: int) -> list[int]:
        return _FRESH.choices(self._tokens, k=count)

    def rows(self, args: Any, tokenizer: Any, *rest: Any) -> Any:
        args.cache_report = True
        if args.dataset_name != "random-ids":
            return self._original_rows(args, tokenizer, *rest)
        if not isinstance(tokenizer, _ServersTokenizer):
            self._tokens = sorted(
                set(range(tokenizer.vocab_size)) - set(tokenizer.added_tokens_decoder)
            )
        serving.ASYNC_REQUEST_FUNCS["vllm"] = self._send
        lengths = (args.random_input_len, args.random_output_len)
        sizes = [compute_random_lens(n, args.random_range_ratio, args.num_prompts) for n in lengths]
        waiting, rows = list(zip(*sizes, strict=True)), []
        while waiting:
            some, waiting = waiting[: args.max_concurrency], waiting[args.max_concurrency :]
            prompts = [self._ids(length) for length, _ in some]
            for _ in range(self._turns):
                for ids, (_, new_tokens) in zip(prompts, some, strict=True):
                    rows.append(DatasetRow(ids, len(ids), new_tokens))
                prompts = [ids + self._ids(self._turn_tokens) for ids in prompts]
        return rows

    async def _send(self, request_func_input: Any, pbar: Any = None) -> Any:
        request = request_func_input
        if next(self._sent) < serving.args.warmup_requests:  # these would repeat the first prompt
            request = replace(request, prompt=self._ids(request.prompt_len))
        if not serving.args.disable_stream:
            usage = {"stream_options": {"include_usage": True}}
            request = replace(request, extra_request_body=usage | request.extra_request_body)
        async with self._conversations[tuple(request.prompt[: serving.args.random_input_len])]:
            return await self._original_send(request, pbar)


def _read_usage(chunk: dict[str, Any], output: Any) -> None:
    details = (chunk.get("usage") or {}).get("prompt_tokens_details") or {}
    output.cached_tokens = details.get("cached_tokens") or output.cached_tokens
    # The chunk that holds the usage has no choice, and the caller reads one.
    chunk["choices"] = chunk.get("choices") or [{"text": "", "delta": {}}]


def main() -> None:
    turns, turn_tokens = int(sys.argv.pop(1)), int(sys.argv.pop(1))
    original_tokenizer = serving.get_tokenizer

    def tokenizer(folder: str) -> Any:
        return original_tokenizer(folder) if folder else _ServersTokenizer(serving.args.base_url)

    serving.get_dataset, serving.get_tokenizer = _FreshPrompts(turns, turn_tokens).rows, tokenizer
    serving._extract_cache_from_sglext = _read_usage
    serving.check_chat_template = lambda _: True  # prompts are ids, so no template is used
    serving.cli_main()


if __name__ == "__main__":
    main()
