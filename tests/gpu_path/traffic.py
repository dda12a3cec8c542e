"""Takes a server through its kinds of step, and through every documented kind of request."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch

from synthetic.tiny import WIDE_TOP_K, mixed_model
from tests.support.agreement import decode_errors, plain_errors, prefill_errors
from tests.support.bf16 import AFTER_A_FLIP, Bounds

# For a server that makes its own choices of keys and experts, some of which rounding flips.
WITHIN_TOP_K, BEYOND_TOP_K = Bounds(AFTER_A_FLIP, median=0.08), Bounds(AFTER_A_FLIP, median=0.2)
UNCACHED = 100  # a seed for a second run of some traffic, whose prompts must be new
LOGIT_NOISE = 0.4  # the most, within top-k; the penalties that are tried are 1.5 and more
LENGTHS = 5, 17, WIDE_TOP_K + 1, 600
_HELLO = {"model": "glm-5", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 4}
_TOOL = {"name": "f", "strict": True, "parameters": {"type": "object", "properties": {}}}


def small_model(**changes):
    return mixed_model(("Q4_K", "IQ2_XXS", "Q8_0"), index_topk=WIDE_TOP_K, **changes)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def scored_prompts(server, oracle, seed=0):
    return prefill_errors(server, oracle, LENGTHS, seed, plain_errors)


def shrinking_batch(server, oracle, seed=1):
    """Through several graphs, padded and not, and across the end of a page."""
    prompts = [prompt(length, seed) for length in (3, 14, 61, 126, 254)]
    samplings = [
        {"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in (3, 12, 6, 9, 8)
    ]
    body = {"input_ids": prompts, "sampling_params": samplings, "return_logprob": True}
    replies = zip(prompts, server.request("/generate", body), strict=True)
    return torch.cat([decode_errors(oracle, ids, reply, plain_errors) for ids, reply in replies])


def cached_prefix(server, oracle, seed=2):
    server.generate(shared := prompt(140, seed), 1)
    reply = server.generate(ids := shared + prompt(9), 12)
    assert reply["meta_info"]["cached_tokens"] == 128
    return decode_errors(oracle, ids, reply, plain_errors)


def prompts_among_streams(server, oracle, seed=3):
    """Streams that ask for no logprobs share their steps with the chunks of a prompt."""

    def stream(ids):
        sampling = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
        return server.request("/generate", {"input_ids": ids, "sampling_params": sampling})

    prompts = [prompt(length, seed) for length in (20, 30, 5, 600, 150)]
    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(stream, ids) for ids in prompts[:2]]
        running.append(pool.submit(stream, prompts[2]))
        server.generate(prompt(5), 2)  # they have begun by now
        running += [pool.submit(stream, ids) for ids in prompts[3:]]
    shortfalls = []  # of each chosen token, behind the oracle's best
    for ids, reply in zip(prompts, running, strict=True):
        tokens = torch.tensor([*ids, *reply.result()["output_ids"]])
        logits = oracle.oracle(tokens[None]).logits[0, len(ids) - 1 : -1]
        shortfalls.append(logits.amax(1) - logits.gather(1, tokens[len(ids) :, None])[:, 0])
    return torch.cat(shortfalls)


def check_shortfalls(shortfalls, bounds):
    """A token wins only if its error and the best one's make up the gap."""
    Bounds(2 * bounds.largest).check(shortfalls)
    assert shortfalls.mean() < min(bounds.median, bounds.rms)


def every_kind_of_request(server):
    chat = "/v1/chat/completions"
    kinds = [
        (chat, {"temperature": 0, "logprobs": True, "top_logprobs": 3}),
        (chat, {"temperature": 0.8, "top_p": 0.7}),
        (chat, {"top_k": 5, "min_p": 0.1, "seed": 1, "n": 3}),
        (chat, {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2}),
        (chat, {"logit_bias": {"40": 5}, "min_tokens": 2, "stop": ["zz"]}),
        (chat, {"response_format": {"type": "json_object"}}),
        (chat, {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": "required"}),
        (chat, {"thinking": {"type": "enabled", "budget_tokens": 2}}),
        ("/v1/messages", {}),
    ]
    for route, fields in kinds:
        assert server.request(route, _HELLO | fields)["usage"]
    body = {"model": "glm-5", "prompt": prompt(77), "max_tokens": 2, "echo": True, "logprobs": 2}
    assert server.request("/v1/completions", body)["usage"]["prompt_tokens"] == 77
    body = {"model": "glm-5", "input": "Hello!", "max_output_tokens": 16}
    assert server.request("/v1/responses", body)["usage"]
    # With no place for whitespace, which a random model would fill.
    sampling = {"json_schema": '{"enum": ["yes", "no"]}', "max_new_tokens": 12, "temperature": 1}
    reply = server.request("/generate", {"input_ids": prompt(9), "sampling_params": sampling})
    assert json.loads(reply["text"]) in ("yes", "no")
    _hang_up(server)


def _hang_up(server):
    sampling = {"max_new_tokens": 200, "ignore_eos": True}
    body = {"input_ids": prompt(9), "sampling_params": sampling, "stream": True}
    url = f"{server.url}/generate"
    with httpx.stream("POST", url, json=body, timeout=600, trust_env=False) as reply:
        assert next(reply.iter_lines()).startswith("data: {")
