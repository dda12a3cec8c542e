"""Tests that every kind of server must pass. They take a module's `served`: a `Served`."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from glm_server.serving.client import RequestFailed
from tests.support.plain_sampling import chances, shortfalls
from tests.support.servers import Server

_LIFTED = {"logit_bias": {str(token): 60 for token in range(40, 46)}}
_NO_FILTER = {"top_k": -1, "top_p": 1}  # in place of the model's defaults
# The scheduler then expects short replies, and has to retract requests when they are not.
OVERBOOKED = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"}
PENALIZED = [
    _LIFTED | {"frequency_penalty": 2},
    _LIFTED | {"presence_penalty": 2, "frequency_penalty": 0.5},
    _LIFTED | {"repetition_penalty": 1.9},
    {"frequency_penalty": -1.5, "repetition_penalty": 0.7},
    {"logit_bias": {"40": 90}, "stop_token_ids": [40], "min_new_tokens": 7, "ignore_eos": False},
]


@dataclass
class Served:
    server: Server
    oracle: torch.nn.Module
    stop_ids: list[int]
    noise: float  # the most by which its logits may differ from the oracle's
    prompts: list[list[int]]  # with --mtp, also one after which drafts are accepted

    def generate(self, prompts, options, **fields):
        defaults = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True, **_NO_FILTER}
        samplings = [defaults | each for each in options]
        body = {"input_ids": prompts, "sampling_params": samplings, **fields}
        return self.server.request("/generate", body)

    def assert_greedy(self, prompt, options, reply):
        behind = shortfalls(self.oracle, prompt, reply["output_ids"], options, self.stop_ids)
        assert behind.max() <= self.noise, (options, reply["output_ids"], behind)


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def test_penalties_alone(served):
    for options in PENALIZED:
        (reply,) = served.generate(served.prompts[:1], [options])
        served.assert_greedy(served.prompts[0], options, reply)
    assert len(reply["output_ids"]) == 8  # it stops as soon as it may


def test_penalties_among_other_requests(served):
    def others():
        for number in range(3):
            served.generate([random_prompt(150, number)], [{"temperature": 1, "max_new_tokens": 2}])

    prompts = (served.prompts * len(PENALIZED))[: len(PENALIZED)]
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(others)
        replies = served.generate(prompts, PENALIZED)
        traffic.result()
    for case in zip(prompts, PENALIZED, replies, strict=True):
        served.assert_greedy(*case)


def test_penalties_after_a_retraction(served):
    """Eight requests outgrow their first page together, in a pool of twelve."""
    options = [each | {"max_new_tokens": 32} for each in (PENALIZED[:3] * 3)[:8]]
    prompts = [random_prompt(40, seed) for seed in range(len(options))]
    replies = served.generate(prompts, options)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    for case in zip(prompts, options, replies, strict=True):
        served.assert_greedy(*case)


def test_a_seed_repeats_and_another_differs(served):
    prompt, hot = random_prompt(150, seed=9), {"temperature": 5, "top_p": 0.95}
    first, again, other, none = (
        served.generate([prompt], [hot | {"sampling_seed": seed}], return_logprob=True)[0]
        for seed in (7, 7, 8, -1)
    )
    assert [it["meta_info"]["cached_tokens"] for it in (first, again)] == [0, 128]
    scores = [it["meta_info"]["output_token_logprobs"] for it in (first, again)]
    assert scores[0] == scores[1]
    assert all(math.isfinite(logprob) for logprob, _, _ in scores[0])
    assert len({tuple(it["output_ids"]) for it in (first, other, none)}) == 3


def test_filters_hold_at_every_position(served):
    options = [
        {"temperature": 4, "min_p": 0.6},
        {"temperature": 9, "top_k": 12, "top_p": 0.2},  # top_p alone would keep all twelve
        {"temperature": 4, "top_k": 2, "sampling_seed": 1, "frequency_penalty": 1},
    ]
    prompt = served.prompts[0]
    for own, reply in zip(options, served.generate([prompt] * 3, options), strict=True):
        # What the noise could move across a filter's edge is let through.
        wider = {"min_p": own.get("min_p", 0) * (1 - served.noise)}
        wider |= {"top_p": min(own.get("top_p", 1) + served.noise / 4, 1)}
        wider |= {"top_k": own.get("top_k", 999) + (served.noise > 0.01)}
        allowed = chances(served.oracle, prompt, reply["output_ids"], own | wider)
        assert allowed.gather(1, torch.tensor(reply["output_ids"])[:, None]).all(), own


def test_the_longest_prompts_are_answered_to_the_end_of_the_context(served):
    status = served.server.request("/status")
    longest, context = status["longest_prompt"], status["context"]
    assert context - 7 <= longest < context
    for length in longest, longest - 58:  # the second is the worst fit for pages
        (reply,) = served.generate([random_prompt(longest)[:length]], [{"max_new_tokens": 999}])
        assert max(context - 4, length + 1) <= length + len(reply["output_ids"]) <= context
    with pytest.raises(RequestFailed, match=f"HTTP 400.* > {longest} maximum"):
        served.generate([random_prompt(longest + 1)], [{}])
