"""The sampling options as a plain loop over transformers' logits, with its own filters."""

from collections import Counter

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


def adjusted_logits(oracle, prompt, output, options, stop_ids=()):
    """For each token of `output`, the logits that it was to be chosen from."""
    rows = oracle(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1].detach()
    for number, row in enumerate(rows):
        before = output[:number]
        if before and "repetition_penalty" in options:
            penalize = RepetitionPenaltyLogitsProcessor(options["repetition_penalty"])
            row[:] = penalize(torch.tensor([before]), row[None])[0]
        for token, count in Counter(before).items():
            row[token] -= options.get("frequency_penalty", 0) * count
            row[token] -= options.get("presence_penalty", 0)
        for token, bias in options.get("logit_bias", {}).items():
            row[int(token)] += bias
        if number < options.get("min_new_tokens", 0):
            row[[*stop_ids, *options.get("stop_token_ids", ())]] = -torch.inf
    return rows


def shortfalls(oracle, prompt, output, options, stop_ids=()):
    """By how much each token's logit was behind the best."""
    rows = adjusted_logits(oracle, prompt, output, options, stop_ids)
    return rows.amax(1) - rows.gather(1, torch.tensor(output)[:, None])[:, 0]


def chances(oracle, prompt, output, options):
    rows = adjusted_logits(oracle, prompt, output, options) / options["temperature"]
    filters = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, kind in filters.items():
        if name in options:
            rows = kind(options[name])(None, rows)
    return rows.softmax(1)
