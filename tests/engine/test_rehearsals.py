"""What lies between a tiny model on a CPU and the real one on CUDA."""

import json

import pytest
import torch

from glm_server.checkpoint.model import open_model
from tests.support.agreement import decode_errors, is_exact, prefill_errors, prompt
from tests.support.rehearsal import Graph
from tests.support.servers import run_cli, serving


def test_cuda_branches_with_two_streams_and_replayed_graphs(tiny, tiny_file, tmp_path):
    flags = ("--dtype", "float32", "--tp", 1, "--enforce-shared-experts-fusion")
    with serving(tmp_path, tiny_file, *flags, probes=["cuda_branches", "decode_graphs"]) as server:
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
    for ids, reply in zip(prompts, replies, strict=True):
        assert is_exact(decode_errors(tiny, ids, reply))
    replays = json.loads((tmp_path / "replays").read_text())
    assert ["DECODE", 3, 4] in replays
    assert ["DECODE", 1, 1] in replays
    assert (tmp_path / "two-streams").exists()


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
@pytest.mark.parametrize("cards", ["4x96GiB", "8x96GiB", "3x96GiB", "6x48GiB"])
def test_the_full_size_model_takes_every_tensor_and_the_planned_bytes(hollow, tmp_path, cards):
    plan = json.loads(run_cli("plan", hollow, "--gpus", cards, "--json").stdout)
    assert plan["fits"]
    assert plan["tp"] * plan["pp"] == int(cards[0])
    with serving(
        tmp_path,
        hollow,
        *("--tp", plan["tp"], "--pp", plan["pp"], "--kernels", "triton", "--force"),
        probes=["cuda_branches", "on_the_meta_device"],
        ready="Rehearsed",
        CUTS=",".join(
            str(last - first + 1) for first, last in (s["layers"] for s in plan["stages"])
        ),
    ):
        stages = [json.loads((tmp_path / f"stage-{n}").read_text()) for n in range(plan["pp"])]
    assert [stage["bytes"] for stage in stages] == [
        stage["weight_bytes"] for stage in plan["stages"]
    ]
    assert {stage["fused_shared_experts"] for stage in stages} == {0}
    model = open_model(hollow)
    accounted = [*(name for stage in stages for name in stage["tensors"]), *model.skipped]
    assert sorted(accounted) == sorted(model.tensors)
    assert len(accounted) == 1809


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
        "--report",
        tmp_path / "report",
        timeout=900,
    )
    assert result.returncode == 0, result.stdout
    report = (tmp_path / "report").read_text()
    for phrase in ("sglang 0.5.23", "--tp=2", "--mtp", "7 of 7", "320 tokens came back", "error"):
        assert phrase in report
