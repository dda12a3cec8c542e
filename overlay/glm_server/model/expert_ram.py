"""The layers whose experts are offloaded to RAM, and the two staging buffers that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glm_server.checkpoint.config import ModelConfig
from glm_server.kernels.matrix import FeedForward
from glm_server.model.offloaded_experts import OffloadedExperts
from glm_server.model.step import Step

# A prefill that averages this many tokens for each expert uses 95% of the experts. It then streams
# whole layers: each is copied to the card while the one before it computes.
_STREAMING_ROUTES_PER_EXPERT = 3


@dataclass(frozen=True)
class Traffic:
    hits: int = 0
    misses: int = 0
    fetched_bytes: int = 0

    def __sub__(self, earlier: Traffic) -> Traffic:
        return Traffic(*(now - getattr(earlier, name) for name, now in vars(self).items()))

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else None


class ExpertRam:
    def __init__(self, config: ModelConfig, layers: Mapping[int, OffloadedExperts]) -> None:
        self._order = {layer: index for index, layer in enumerate(layers)}
        self.layers = list(layers.values())
        for layer in self.layers:
            layer.make_slots()
        size, device = max(len(it.ram) for it in self.layers), self.layers[0].slots.device
        self._staging_buffers = [
            torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2)
        ]
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._min_streamed_tokens = (
            _STREAMING_ROUTES_PER_EXPERT * config.n_routed_experts // config.num_experts_per_tok
        )
        # While a prefill streams layers: the experts in each layer's slots.
        self._cached: list[list[int]] = []
        self._prefetched = self._streamed_bytes = 0

    def start_step(self, step: Step) -> None:
        self._cached, self._prefetched = [], 0
        if step.is_prefill and len(step.positions) >= self._min_streamed_tokens:
            tables = (layer.table.expert_in.tolist() for layer in self.layers)
            self._cached = [[expert for expert in table if expert >= 0] for table in tables]
            self._prefetch_next()

    def experts_for(self, layer: int, ids: Tensor, step: Step) -> tuple[FeedForward, Tensor]:
        """Returns matrices on the card that hold the experts `ids`, and `ids` remapped to them."""
        index = self._order[layer]
        if not self._cached:
            return self.layers[index].fetch(ids, step, self._staging_for(index))
        if self._prefetched == index + 1:  # a prefill in halves calls this twice for each layer
            if self._copy_stream:
                torch.cuda.current_stream().wait_stream(self._copy_stream)
            self._prefetch_next()
        return self.layers[index].matrices_in(self._staging_for(index)), ids

    def traffic(self) -> Traffic:
        """Totals since the start. Streamed layers add bytes, but neither hits nor misses."""
        hits, misses = zip(*(layer.table.counts.tolist() for layer in self.layers), strict=True)
        sizes = (count * sum(it.sizes) for count, it in zip(misses, self.layers, strict=True))
        return Traffic(sum(hits), sum(misses), sum(sizes) + self._streamed_bytes)

    def _staging_for(self, index: int) -> Tensor:
        return self._staging_buffers[index % 2][: len(self.layers[index].ram)]

    def _prefetch_next(self) -> None:
        index, self._prefetched = self._prefetched, self._prefetched + 1
        if index == len(self.layers):
            return
        if self._copy_stream:  # wait until the layer that last used this buffer has read it
            self._copy_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copy_stream):
            self._streamed_bytes += self.layers[index].copy_all(
                self._staging_for(index), self._cached[index]
            )
