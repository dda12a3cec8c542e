"""The bytes that any implementation of a step must read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.model.decoder import Decoder
from glm_server.model.step import Step
from glm_server.planning.geometry import INDEX_PAGE_BYTES, PAGE


class _CountingExperts:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.used: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def route(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        ids, weights = self._ops.route(*arguments)
        self.used.update(ids[ids >= 0].unique().tolist())
        return ids, weights


def least_bytes(decoder: Decoder, step: Step, run: Callable[[Decoder], object]) -> int:
    """Each weight in use once, in the file's size, and the cache rows that are scored or chosen."""
    counters = [_CountingExperts(decoder.ops) for _ in decoder.layers]
    pairs = list(zip(decoder.layers, counters, strict=True))
    run(replace(decoder, layers=[replace(layer, ops=cast(Ops, ops)) for layer, ops in pairs]))
    lengths = dict(zip(step.requests.tolist(), (step.positions + 1).tolist(), strict=True))
    assert decoder.head
    total = sum(_sizes(decoder.head.matrix))
    for layer, counter in pairs:
        parts = layer.attention, layer.indexer, replace(layer.feed_forward, experts=None)
        total += sum(
            _sizes(tuple(value for part in parts if part for value in vars(part).values()))
        )
        if experts := layer.feed_forward.experts:
            total += sum(_sizes(experts)) * len(counter.used) // experts[0].stack
        rows = (n if step.is_prefill else min(n, layer.config.index_topk) for n in lengths.values())
        shards = layer.shards.ranks.size if layer.shards else 1
        total += sum(rows) * step.cache.latents(layer.cache_layer)[0].nbytes // shards
        total += sum(lengths.values()) * INDEX_PAGE_BYTES // PAGE if layer.indexer else 0
    return total


def _sizes(weights: object) -> Iterator[int]:
    if isinstance(weights, Tensor):
        yield weights.nbytes
    elif isinstance(weights, PackedMatrix):
        yield weights.stack * weights.rows * weights.quant.row_bytes(weights.columns)
    elif isinstance(weights, tuple):
        yield from (size for each in weights for size in _sizes(each))
