"""How close bf16 must come to transformers in fp32.

Rounding flips some choices of keys and experts, and a flip moves a logprob as far as a fault does.
So the tight bounds are for runs in which both sides are made to choose alike.
"""

import contextlib
from dataclasses import dataclass

import torch

from tests.support.forcing import SWITCH, drawn_experts, drawn_keys
from tests.support.oracle_choices import choosing


@dataclass(frozen=True)
class Bounds:
    """On the errors of logprobs. A NaN is outside all of them."""

    largest: float
    rms: float = torch.inf
    median: float = torch.inf

    def check(self, errors):
        found = figures_of(errors)
        assert all(found[name] < bound for name, bound in vars(self).items()), (found, self)


def figures_of(errors):
    rms = errors.square().mean().sqrt()
    return {"largest": errors.max().item(), "rms": rms.item(), "median": errors.median().item()}


# Over several seeds the worst were 0.21 and, for a dozen tokens, 0.05. With fp8, 0.67 and 0.09.
SAME_CHOICES = Bounds(largest=0.4, rms=0.08)
SAME_CHOICES_FP8_CACHE = Bounds(largest=1.0, rms=0.15)
# When each side makes its own choices, flips alone reach 4. Only a median can then be tight.
AFTER_A_FLIP = 6


@contextlib.contextmanager
def same_choices(server, tiny):
    """For a server with the probe `drawn_choices`. Use prompts that it has not cached."""

    def choose(layer, kind, scores, best):
        tokens, count = best.shape
        if kind == "keys":  # a row with padding holds every position already, so 0 may repeat
            keys = drawn_keys(layer, tiny.oracle.config.index_topk)
            return keys[:tokens, :count].clamp(min=0).long()
        return drawn_experts(layer, count, scores.shape[1])[:tokens] if kind == "experts" else best

    (switch := server.folder / SWITCH).touch()
    try:
        with choosing(tiny.oracle, choose):
            yield
    finally:
        switch.unlink()
