"""Experts in RAM, against transformers."""

import re

import httpx

from synthetic.tiny import prompt
from tests.support.agreement import decode_errors, is_exact, prefill_errors
from tests.support.servers import serving, wait_until


def test_a_shrinking_batch_is_exact_and_counted(tiny, tiny_file, tmp_path):
    flags = ("--dtype", "float32", "--tp", 1, "--enforce-shared-experts-fusion")
    flags += "--expert-ram", "1GiB", "--expert-slots", 2
    with serving(tmp_path, tiny_file, *flags) as server:
        assert all(map(is_exact, prefill_errors(server, tiny)))
        prompts = [prompt(length, seed=3) for length in (3, 14, 61, 126, 40)]
        samplings = [
            {"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in (3, 12, 6, 9, 15)
        ]
        replies = server.request(
            "/generate",
            {"input_ids": prompts, "sampling_params": samplings, "return_logprob": True},
        )
        pattern, url = r"(?m)^glm_server_expert_(\w+){.*} [0-9.]*[1-9]", f"{server.url}/metrics"
        wanted = {"hits_total", "misses_total", "fetched_bytes_total"}
        wait_until(
            lambda: wanted <= set(re.findall(pattern, httpx.get(url, trust_env=False).text)),
            9,
            wanted,
        )
    for ids, reply in zip(prompts, replies, strict=True):
        assert is_exact(decode_errors(tiny, ids, reply))
