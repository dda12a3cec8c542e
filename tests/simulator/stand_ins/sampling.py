"""torch forms of flashinfer's sampling kernels."""

import functools

import torch

from tests.simulator.cuda.launches import launcher_of
from tests.simulator.cuda.library import note
from tests.simulator.stand_ins import hollow


def install(sampling):
    def returning(function, *, draws):
        def call(probs, *limits, **_options):
            _build_once()
            out = (
                probs.new_empty(len(probs), dtype=torch.int32) if draws else torch.empty_like(probs)
            )
            finish = (lambda kept: kept.multinomial(1)[:, 0]) if draws else (lambda kept: kept)
            if hollow.skips(out, probs):
                return out.zero_()
            launcher_of(lambda out, *args: out.copy_(finish(function(*args))))(out, probs, *limits)
            return out

        return call

    sampling.top_k_renorm_probs = returning(_top_k, draws=False)
    sampling.top_p_renorm_probs = returning(_top_p, draws=False)
    sampling.min_p_sampling_from_probs = returning(_min_p, draws=True)
    sampling.top_k_top_p_sampling_from_probs = returning(
        lambda probs, k, p: _top_k(probs, k) * (_top_p(probs, p) > 0), draws=True
    )


@functools.cache
def _build_once():
    note("compile", "flashinfer.sampling")


def _at_least(probs, floor):
    kept = probs * (probs >= floor)
    return kept / kept.sum(1, keepdim=True)


def _top_k(probs, k):
    last = k.long().clamp(1, probs.shape[1])[:, None] - 1
    return _at_least(probs, probs.sort(descending=True).values.gather(1, last))


def _top_p(probs, p):
    ordered = probs.sort(descending=True).values
    last = (ordered.cumsum(1) < p[:, None]).sum(1, keepdim=True).clamp(max=probs.shape[1] - 1)
    return _at_least(probs, ordered.gather(1, last))


def _min_p(probs, p):
    return _at_least(probs, probs.amax(1, keepdim=True) * p[:, None])
