"""In fp32, a top-k whose last place is nearly tied may fall either way, depending on the CPU.

No error is excused for that. The oracle takes the other side of the tie, and must then agree.
"""

import torch

from tests.support.oracle_choices import choosing, size_of

NEAR = 1e-4  # of a row's largest score; rounding moves a score by up to 1e-5 of that
_MOST_FLIPS = 4


def logprobs_and_ties(tiny, ids, flips=()):
    """A tie is a (layer, kind, position). At each of `flips`, the runner-up gets the last place."""
    ties = []

    def choose(layer, kind, scores, best):
        count = best.shape[1]
        if count == scores.shape[1]:
            return best
        values, ranked = scores.topk(count + 1)
        is_tied = values[:, -2] - values[:, -1] < NEAR * size_of(scores)
        for position in is_tied.nonzero()[:, 0].tolist():
            ties.append(tie := (layer, kind, position))
            if tie in flips:
                ranked[position, -2] = ranked[position, -1]
        return ranked[:, :count]

    with choosing(tiny.oracle, choose):
        return tiny.logprobs(ids), ties


def nearest_logprobs(tiny, ids, served, tolerance):
    """The oracle's last `len(served)` logprobs, with its ties decided as the server's were."""

    def attempt(flips):
        logprobs, ties = logprobs_and_ties(tiny, ids, flips)
        return logprobs[-len(served) :], flips, ties

    def distance(attempted):
        return torch.dist(attempted[0], served)

    best = attempt(())
    for _ in range(_MOST_FLIPS):
        logprobs, flips, ties = best
        if (logprobs - served).abs().max() < tolerance:
            break
        others = (attempt((*flips, tie)) for tie in ties if tie not in flips)
        best = min([best, *others], key=distance)
        if best[1] == flips:
            break
    return best[0]
