"""A stream that is running while another request prefills."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx

from synthetic.tiny import prompt


def assert_streams_during_a_prefill(server, chunk, stages=1):
    """A prompt of many chunks must not hold up a running stream, nor change its tokens."""
    ids, long = ([token % 400 for token in prompt(length, seed=7)] for length in (9, 12 * chunk))

    def body(ids, tokens):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return {"input_ids": ids, "sampling_params": sampling}

    alone = server.request("/generate", body(ids, 100))["output_ids"]
    headers = {"Authorization": f"Bearer {server.key}"} if server.key else {}
    options = {"headers": headers, "timeout": 600, "trust_env": False}
    streamed = body(ids, 100) | {"stream": True}
    with (
        ThreadPoolExecutor(1) as pool,
        httpx.stream("POST", f"{server.url}/generate", json=streamed, **options) as reply,
    ):
        other, meanwhile = None, 0
        for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
            other = other or pool.submit(server.request, "/generate", body(long, 1))
            meanwhile += not other.done()
            tokens = json.loads(line[6:])["output_ids"]
    assert tokens == alone
    assert 12 // stages <= meanwhile < 50
    assert other.result()["output_ids"] == server.generate(long, 1, score_from=0)["output_ids"]
