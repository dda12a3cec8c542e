"""What lies between a tiny model on a CPU and the real one on CUDA."""

import json
import re

import httpx
import pytest
import torch

from synthetic.tiny import prompt
from tests.support.agreement import decode_errors, is_exact, prefill_errors
from tests.support.rehearsal import Graph
from tests.support.servers import SPARE_RAM, run_cli, serving, wait_until


def test_replayed_graphs(tiny, tiny_file, tmp_path):
    flags = ("--dtype", "float32", "--tp", 1, "--enforce-shared-experts-fusion")
    flags += "--expert-ram", "1GiB", "--expert-slots", 2
    with serving(tmp_path, tiny_file, *flags, probes=["decode_graphs"]) as server:
        assert all(map(is_exact, prefill_errors(server, tiny)))
        # Requests end one by one, so a graph is replayed for other requests, and with padding.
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
    replays = json.loads((tmp_path / "replays").read_text())
    assert ["DECODE", 3, 4] in replays
    assert ["DECODE", 1, 1] in replays


@pytest.mark.parametrize(
    "fault", [lambda x: x[0].item(), torch.Tensor.tolist, lambda x: x[x > 0], torch.nonzero]
)
def test_the_stand_in_graph_refuses_what_a_real_one_cannot_hold(fault):
    with pytest.raises(AssertionError):
        Graph().capture(lambda: fault(torch.ones(2)))


def test_the_stand_in_graph_does_not_follow_a_moved_buffer():
    state, graph = {"buffer": torch.ones(1)}, Graph()
    output = graph.capture(lambda: state["buffer"] * 2)
    state["buffer"].fill_(3)
    state["buffer"] = torch.full((1,), 5.0)
    graph.replay()
    assert output.item() == 6


@pytest.mark.slow
def test_selftest_passes_and_writes_its_report(tmp_path):
    result = run_cli(
        "selftest",
        "--device",
        "cpu",
        "--tp",
        2,
        "--mtp",
        "--ram-cache",
        "--expert-ram=1GiB",
        "--report",
        tmp_path / "report",
        timeout=900,
        PYTHONPATH=SPARE_RAM,
    )
    assert result.returncode == 0, result.stdout
    report = (tmp_path / "report").read_text()
    for phrase in ("sglang 0.5.23", "--tp=2", "--mtp", "7 of 7", "320 tokens came back", "error"):
        assert phrase in report
