"""Holds a server's logprobs against the oracle's, and its memory against the plan."""

import json

import pytest
import torch

from synthetic.tiny import TOP_K, prompt
from tests.support.servers import run_cli

EXACT = 1e-3


def prefill_errors(server, tiny, lengths=(5, TOP_K + 1, 70, 200)):
    """Errors at positions that see every key, and at those that see a selection."""
    prompts = [prompt(length) for length in lengths]
    within, beyond, top_k = [], [], tiny.oracle.config.index_topk
    for ids, reply in zip(prompts, server.generate(prompts, 1, score_from=0), strict=True):
        served = torch.tensor(
            [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]
        )
        errors = (served - tiny.logprobs(ids)).abs()
        within.append(errors[:top_k])
        beyond.append(errors[top_k:])
    return torch.cat(within), torch.cat(beyond)


def decode_errors(tiny, ids, reply):
    served, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    return (torch.tensor(served) - tiny.logprobs([*ids, *tokens])[-len(tokens) :]).abs()


def is_exact(errors):
    # A near-tie in a top-k may fall the other way at a rare position.
    return bool((errors < EXACT).float().mean() >= 0.99)


def assert_holds_what_was_planned(server, *arguments):
    plan = json.loads(run_cli("plan", *arguments, "--device", "cpu", "--json").stdout)
    ranks = [json.loads(path.read_text()) for path in server.folder.glob("held-*.json")]
    assert len(ranks) == plan["tp"]
    fullest = max(held["weights"] for held in ranks)
    offloaded = plan["expert_ram_bytes"] / plan["tp"] + plan["stages"][0]["expert_slot_bytes"]
    assert fullest == pytest.approx(plan["weight_bytes_per_gpu"] + offloaded, rel=0.01)
    for held in ranks:
        assert held["cache"] == pytest.approx(plan["kv_bytes_per_token"] * held["tokens"], rel=0.01)
