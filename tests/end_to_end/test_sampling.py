"""Sampling options and the end of the context, against a plain loop over transformers."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from glm_server.checkpoint.local import open_model
from glm_server.demo.lines import DEMO_MODEL, GREETING
from synthetic.tiny import Tiny
from tests.support.agreement import EXACT, decode_errors, is_exact
from tests.support.oracle import oracle_of
from tests.support.plain_sampling import chances
from tests.support.sampling_cases import (  # noqa: F401
    OVERBOOKED,
    Served,
    random_prompt,
    test_a_seed_repeats_and_another_differs,
    test_filters_hold_at_every_position,
    test_penalties_after_a_retraction,
    test_penalties_alone,
    test_penalties_among_other_requests,
    test_the_longest_prompts_are_answered_to_the_end_of_the_context,
)
from tests.support.servers import serving

POOL = 768
FLAGS = (
    *("--dtype=float32", "--max-running-requests=8", "--chunked-prefill-size=128"),
    *("--context=1024", f"--max-total-tokens={POOL}"),  # which makes the context shorter
)
KINDS = {"plain": ["--ram-cache=2GiB"], "drafting": ["--mtp"], "pipeline": ["--pp=2"]}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, marks=[pytest.mark.xdist_group(f"sampling {kind}"), *slow])
        for kind, slow in {"plain": [], "drafting": [], "pipeline": [pytest.mark.slow]}.items()
    ],
)
def served(request, tiny, tiny_file, tmp_path_factory):
    """The demo has a NextN block, and the random model an indexer that reads its keys."""
    is_demo = request.param == "drafting"
    file, oracle = (DEMO_MODEL, oracle_of(DEMO_MODEL)) if is_demo else (tiny_file, tiny.oracle)
    folder, flags = tmp_path_factory.mktemp("sampling"), (*FLAGS, *KINDS[request.param])
    with serving(folder, file, *flags, **OVERBOOKED) as it:
        it.kind, chat = request.param, {"messages": [{"role": "user", "content": GREETING}]}
        prompts = [it.request("/v1/tokenize", chat)["tokens"], random_prompt(61)]
        yield Served(it, oracle, open_model(file).vocabulary.stop_ids(), EXACT, prompts)


def test_min_tokens_that_a_reply_reaches_anyway_change_nothing(served):
    options = {"max_new_tokens": 40, "ignore_eos": False}
    free, held = served.generate(
        served.prompts[:1] * 2, [options, options | {"min_new_tokens": 21}]
    )
    assert len(free["output_ids"]) > 21
    assert held["output_ids"] == free["output_ids"]
    if served.server.kind == "drafting":
        assert held["meta_info"]["spec_accept_length"] > 1.5


def test_seeded_draws_follow_the_filtered_distribution(served):
    prompt = served.prompts[0]
    options = {"temperature": 6, "top_k": 6, "top_p": 0.7, "min_p": 0.05, "max_new_tokens": 2}
    seeded = [options | {"sampling_seed": seed} for seed in range(240)]
    outputs = [reply["output_ids"] for reply in served.generate([prompt] * 240, seeded)]
    first = Counter(output[0] for output in outputs).most_common(1)[0][0]
    drawn = [it[0] for it in outputs], [second for token, second in outputs if token == first]
    for tokens, row in zip(drawn, chances(served.oracle, prompt, [first, 0], options), strict=True):
        counts, expected = torch.tensor(tokens).bincount(minlength=len(row)), len(tokens) * row
        assert ((counts - expected).abs() <= 4 * (expected * (1 - row)).sqrt()).all()


def test_the_choices_of_a_seeded_request_differ_and_repeat(served):
    body = {"model": "glm-5", "prompt": [1, 2, 3], "n": 3, "seed": 5, "temperature": 9}
    first, again = (
        [choice["text"] for choice in served.server.request("/v1/completions", body)["choices"]]
        for _ in range(2)
    )
    assert first == again
    assert len(set(first)) == 3


def test_many_clients_in_a_small_pool(served):
    """With shared prefixes, eviction, retraction and aborts, every logprob is transformers'."""
    draw, oracle = random.Random(0), Tiny(served.oracle, {}, {})
    prefixes = [random_prompt(length, seed=4) for length in (70, 130, 140, 200, 200, 260)]
    jobs = [
        (draw.choice(prefixes) + random_prompt(draw.randint(1, 20), seed), draw.choice([3, 40, 90]))
        for seed in range(24)
    ]

    def ask(number):
        prompt, new_tokens = jobs[number]
        if number % 6 == 5:
            hang_up(served.server, prompt)
        return served.server.generate(prompt, new_tokens)

    aborted = metric(served.server, "sglang:num_aborted_requests_total")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(len(jobs))))
    # Whatever the timing above, these outgrow the pool together.
    crowd = [random_prompt(50, seed) for seed in range(8)]
    jobs += [(prompt, 90) for prompt in crowd]
    replies += served.server.generate(crowd, 90)
    # One after the other, these push each other out of the pool.
    jobs += [([*prefix, 0], 2) for prefix in prefixes * 2]
    replies += [served.server.generate(*job) for job in jobs[len(replies) :]]

    errors = [decode_errors(oracle, ids, it) for (ids, _), it in zip(jobs, replies, strict=True)]
    assert is_exact(torch.cat(errors))
    facts = [reply["meta_info"] for reply in replies]
    assert sum(it["num_retractions"] for it in facts) > 0
    assert sum(it["cached_tokens"] for it in facts) > 0
    assert metric(served.server, "sglang:num_aborted_requests_total") > aborted
    if served.server.kind == "plain":
        assert any((it["cached_tokens_details"] or {}).get("host") for it in facts[-6:])
    else:
        assert any(it["cached_tokens"] < 64 for it in facts[-6:])


def hang_up(server, prompt):
    sampling = {"max_new_tokens": 300, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    url = f"{server.url}/generate"
    with httpx.stream("POST", url, json=body, timeout=600, trust_env=False) as reply:
        assert any(line.startswith("data: {") for line in reply.iter_lines())


def metric(server, name):
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))
