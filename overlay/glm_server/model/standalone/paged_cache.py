"""A minimal cache for checks and benchmarks. Serving uses sglang's."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.checkpoint.dimensions import INDEX_DIM
from glm_server.checkpoint.quant_types import round_up
from glm_server.kernels import samples
from glm_server.model.decoder import Decoder
from glm_server.model.step import Step
from glm_server.planning.geometry import INDEX_PAGE_BYTES, PAGE, shard_page


class PagedCache:
    """Room for `requests` of `length` tokens, on shuffled pages. `dtype` is uint8 for fp8.

    With `buffers`, all layers share that many buffers. That is for timing, and gives wrong answers.
    """

    def __init__(
        self,
        decoder: Decoder,
        requests: int,
        length: int,
        dtype: torch.dtype,
        device: torch.device,
        buffers: int | None = None,
    ) -> None:
        self.slot_table = samples.scattered_pages(requests, round_up(length, PAGE), device)
        pages, layers = self.slot_table.numel() // PAGE + 1, range(len(decoder.layers))[:buffers]
        exact = dtype == torch.float32
        width, kind = (PAGE * INDEX_DIM, dtype) if exact else (INDEX_PAGE_BYTES, torch.uint8)
        rows = pages * shard_page(own.ranks.size if (own := decoder.layers[0].shards) else 1)
        self._latents = [samples.empty_latent_cache(rows, dtype, device) for _ in layers]
        self._index_keys = [torch.zeros(pages, width, dtype=kind, device=device) for _ in layers]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self._latents + self._index_keys)

    def latents(self, layer: int) -> Tensor:
        return self._latents[layer % len(self._latents)]

    def index_keys(self, layer: int) -> Tensor:
        return self._index_keys[layer % len(self._index_keys)]

    def step(self, requests: Tensor, positions: Tensor) -> Step:
        slots = self.slot_table[requests, positions].long()
        return Step(positions, slots, requests, self.slot_table, self.slot_table.shape[1], self)

    def fill_at_random(self) -> None:
        """Fills the cache as a prefill would, but far faster. Some rows repeat."""
        for cache in self._latents:
            _tile(cache, samples.random_latent_cache(4096, cache.dtype, cache.device))
        for cache in self._index_keys:
            for pages in cache.split(4096):  # all different, since top-k is slower on ties
                pages.copy_(samples.random_index_cache(len(pages), cache.device))


def _tile(cache: Tensor, rows: Tensor) -> None:
    whole = len(cache) // len(rows) * len(rows)
    cache[:whole].view(-1, *rows.shape).copy_(rows)
    cache[whole:] = rows[: len(cache) - whole]
