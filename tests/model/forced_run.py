"""Runs the decoder in bf16 on the keys and experts that transformers chose for the same prompts."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import pad

from glm_server.model.standalone import scoring
from glm_server.model.standalone.paged_cache import PagedCache
from tests.support.forcing import as_selection, force, routes_to
from tests.support.oracle_choices import choosing, size_of


@dataclass(frozen=True)
class Expected:
    ids: list[int]
    logprobs: torch.Tensor
    scores: dict  # by layer and kind, as are the choices
    choices: dict


def expected_of(tiny, ids):
    scores, choices = {}, {}

    def record(layer, kind, candidates, best):
        scores[layer, kind] = candidates
        choices[layer, kind] = as_selection(best) if kind == "keys" else best
        return best

    with choosing(tiny.oracle, record):
        return Expected(ids, tiny.logprobs(ids), scores, choices)


class _OraclesChoices:
    """Replaces the decoder's own choices, after grading them by the oracle's scores."""

    def __init__(self, expected):
        self._expected, self.regrets = expected, {"keys": [], "experts": []}

    def keys(self, layer, step, own):
        return self._graded((layer.cache_layer, "keys"), step, own)

    def experts(self, layer, step, logits, own):
        return routes_to(self._graded((layer.cache_layer, "experts"), step, own[0]), layer, logits)

    def _graded(self, which, step, own):
        rows = []
        for request, position, chosen in zip(step.requests, step.positions, own, strict=True):
            expected = self._expected[request]
            best, scores = expected.choices[which][position], expected.scores[which][position]
            rows.append(best := pad(best, (0, len(chosen) - len(best)), value=-1))
            self.regrets[which[1]].append(_regret(scores, best[best >= 0], chosen[chosen >= 0]))
        return torch.stack(rows)


def _regret(scores, best, chosen):
    """How far the worst of `chosen` is behind the worst of `best`, relative to the top score."""
    if not len(chosen) == len(chosen.unique()) == len(best):
        return torch.tensor(torch.inf)
    return (scores[best].min() - scores[chosen].min()) / size_of(scores[None])[0]


def forced_errors(decoder, expected, cache_dtype):
    """Each token's error in its logprob, and its regret for each choice of keys and of experts."""

    def cache(decoder, requests, length, _, device):
        return PagedCache(decoder, requests, length, cache_dtype, device)

    with pytest.MonkeyPatch.context() as patches:
        force(choices := _OraclesChoices(expected), patches.setattr)
        patches.setattr(scoring, "PagedCache", cache)
        found = scoring.next_token_logprobs(decoder, [it.ids for it in expected])
    pairs = zip(found, expected, strict=True)
    errors = torch.cat([(torch.tensor(ours) - it.logprobs).abs() for ours, it in pairs])
    return {"logprobs": errors} | {kind: torch.stack(it) for kind, it in choices.regrets.items()}
