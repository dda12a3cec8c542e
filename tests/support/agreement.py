"""Holds a server's logprobs against the oracle's, and its memory against the plan."""

import json

import pytest
import torch

from synthetic.tiny import TOP_K, prompt
from tests.support.near_ties import nearest_logprobs
from tests.support.servers import run_cli

EXACT = 1e-3  # in fp32


def plain_errors(tiny, ids, served):
    """Of `served`, which are the logprobs of the last tokens of `ids`."""
    return (torch.tensor(served) - tiny.logprobs(ids)[-len(served) :]).abs()


def fp32_errors(tiny, ids, served):
    """Likewise, but a near-tie in one of the oracle's choices may fall either way."""
    served = torch.tensor(served)
    return (served - nearest_logprobs(tiny, ids, served, EXACT)).abs()


def prefill_errors(server, tiny, lengths=(5, TOP_K + 1, 70, 200), seed=0, measure=fp32_errors):
    """Errors at positions that see every key, and at those that see a selection."""
    prompts = [prompt(length, seed) for length in lengths]
    within, beyond, top_k = [], [], tiny.oracle.config.index_topk
    for ids, reply in zip(prompts, server.generate(prompts, 1, score_from=0), strict=True):
        served, tokens, _ = zip(*reply["meta_info"]["input_token_logprobs"][1:], strict=True)
        assert list(tokens) == ids[1:]
        errors = measure(tiny, ids, served)
        within.append(errors[:top_k])
        beyond.append(errors[top_k:])
    return torch.cat(within), torch.cat(beyond)


def decode_errors(tiny, ids, reply, measure=fp32_errors):
    served, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    assert list(tokens) == reply["output_ids"]
    return measure(tiny, [*ids, *tokens], served)


def is_within(errors, bound):
    """At every position. A NaN fails, and so does having no positions."""
    return len(errors) > 0 and bool((errors < bound).all())


def is_exact(errors):
    return is_within(errors, EXACT)


def assert_holds_what_was_planned(server, *arguments):
    plan = json.loads(run_cli("plan", *arguments, "--device", "cpu", "--json").stdout)
    ranks = [json.loads(path.read_text()) for path in server.folder.glob("held-*.json")]
    assert len(ranks) == plan["tp"]
    fullest = max(held["weights"] for held in ranks)
    offloaded = plan["expert_ram_bytes"] / plan["tp"] + plan["stages"][0]["expert_slot_bytes"]
    assert fullest == pytest.approx(plan["weight_bytes_per_gpu"] + offloaded, rel=0.01)
    for held in ranks:
        assert held["cache"] == pytest.approx(plan["kv_bytes_per_token"] * held["tokens"], rel=0.01)
