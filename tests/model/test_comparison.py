"""The fp32 comparison with transformers: what it rejects, and the one thing that it allows."""

import math

import pytest
import torch

from synthetic.tiny import TOP_K, prompt
from tests.support import near_ties
from tests.support.agreement import EXACT, fp32_errors, is_exact, plain_errors
from tests.support.near_ties import logprobs_and_ties

IDS = prompt(3 * TOP_K)


@pytest.mark.parametrize("error", [math.nan, math.inf, 5.0, 2 * EXACT])
def test_one_bad_position_in_a_thousand_is_rejected(error):
    errors = torch.zeros(1000)
    assert is_exact(errors)
    errors[500] = error
    assert not is_exact(errors)


def test_no_positions_are_no_agreement():
    assert not is_exact(torch.zeros(0))


def first_flip(tiny, monkeypatch, kind):
    """The logprobs after a tie has fallen the other way, and its position."""
    monkeypatch.setattr(near_ties, "NEAR", 4e-3)  # so that a short prompt has some
    tie = next(tie for tie in logprobs_and_ties(tiny, IDS)[1] if tie[1] == kind)
    return logprobs_and_ties(tiny, IDS, [tie])[0].tolist(), tie[2]


@pytest.mark.parametrize("kind", ["keys", "experts"])
def test_a_choice_may_differ_only_at_a_near_tie(tiny, monkeypatch, kind):
    served, _ = first_flip(tiny, monkeypatch, kind)
    assert not is_exact(plain_errors(tiny, IDS, served))
    assert is_exact(fp32_errors(tiny, IDS, served))
    monkeypatch.undo()  # it is no longer near
    assert not is_exact(fp32_errors(tiny, IDS, served))


@pytest.mark.parametrize("error", [math.nan, 5.0, 2 * EXACT])
def test_a_near_tie_excuses_no_other_error(tiny, monkeypatch, error):
    served, position = first_flip(tiny, monkeypatch, "keys")
    served[position] += error
    assert not is_exact(fp32_errors(tiny, IDS, served))
