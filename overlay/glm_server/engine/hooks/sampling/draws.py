"""Draws tokens for requests with a seed, or with filters whose order matters.

sglang's kernels take no seed, apply `top_k` and `top_p` in an order that depends on the rest of
the batch, and skip `min_p` when they verify drafts.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from torch import Tensor

from glm_server.engine.hooks.sampling.rows import on_device

_ROWS_AT_ONCE = 64  # bounds the memory for sorting probabilities


def needs_own_sampler(options: Any) -> bool:
    has_two_filters = options.top_k != TOP_K_ALL and options.top_p < 1
    has_seed = options.sampling_seed is not None
    return options.top_k > 1 and (has_seed or has_two_filters or options.min_p > 0)


class Draws:
    """Samples one step's tokens for the `rows` of the batch that need our sampler."""

    def __init__(self, batch: Any, rows: Sequence[int]) -> None:
        requests, info = [batch.reqs[row] for row in rows], batch.sampling_info
        device = info.top_ks.device
        self.rows = on_device(rows, torch.int64, device)
        self._seeds = on_device(list(map(_seed_of, requests)), torch.int64, device)
        self._filters = [it[self.rows] for it in (info.top_ks, info.top_ps, info.min_ps)]
        self._most = min(max(it.sampling_params.top_k for it in requests), info.vocab_size)

    def tokens(self, probabilities: Tensor, positions: Tensor) -> Tensor:
        """Takes the whole batch, as [requests, positions, …], and returns the tokens of `rows`."""
        step = max(_ROWS_AT_ONCE // positions.shape[1], 1)
        parts = (it.split(step) for it in (self.rows, self._seeds, *self._filters))
        return torch.cat(
            [
                self._draw(
                    probabilities[rows], _splitmix64(seeds)[:, None] + positions[rows], *filters
                )
                for rows, seeds, *filters in zip(*parts, strict=True)
            ]
        )

    def _draw(self, probabilities: Tensor, keys: Tensor, *filters: Tensor) -> Tensor:
        top_k, top_p, min_p = (it[:, None, None] for it in filters)
        best, ids = probabilities.topk(self._most)
        best = best.double() * (torch.arange(self._most, device=ids.device) < top_k)
        sums = best.cumsum(2)
        is_kept = (sums - best < top_p * sums[..., -1:]) & (best >= min_p * best[..., :1])
        # Gumbel-max sampling, as the argmax of p / Exp(1). Each token's noise is a hash of the
        # seed, the position and the token id, so it depends neither on the batch nor on rounding
        # elsewhere in the row.
        bits = _logical_shift(_splitmix64(_splitmix64(keys)[..., None] + ids), 12)
        clocks = -((bits.double() + 0.5) / 2**52).log()
        return ids.gather(2, (best * is_kept / clocks).argmax(2, keepdim=True))[..., 0]


def _seed_of(request: Any) -> int:
    """The request's seed, or else a hash of its id, which is random but equal on every rank."""
    seed = request.sampling_params.sampling_seed
    if seed is None:
        seed = int.from_bytes(hashlib.sha256(request.rid.encode()).digest()[:8])
    return _signed(seed)


def _splitmix64(values: Tensor) -> Tensor:
    """SplitMix64, on integers that wrap around."""
    values = (values + 1) * _signed(0x9E3779B97F4A7C15)
    values = (values ^ _logical_shift(values, 30)) * _signed(0xBF58476D1CE4E5B9)
    values = (values ^ _logical_shift(values, 27)) * _signed(0x94D049BB133111EB)
    return values ^ _logical_shift(values, 31)


def _logical_shift(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
