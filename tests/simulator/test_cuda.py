"""The stand-in for CUDA is as strict as a card."""

import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu_path


def run(code, **variables):
    """In a process of its own, since a fault spoils the context for good."""
    command = [sys.executable, "-c", f"import torch\nx = torch.ones(2, device='cuda')\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_a_capture_runs_nothing_and_a_replay_uses_its_addresses():
    state, graph = {"buffer": torch.ones(1, device="cuda")}, torch.cuda.CUDAGraph()
    kept = state["buffer"]
    with torch.cuda.graph(graph):
        output = state["buffer"].add_(1) * 2
    assert kept.item() == 1
    state["buffer"] = torch.full((1,), 5.0, device="cuda")
    graph.replay()
    assert output.item() == 4


@pytest.mark.parametrize("wait", ["x[0].item()", "x[x > 0]"])
def test_a_capture_refuses_to_wait(wait):
    result = run(f"with torch.cuda.graph(torch.cuda.CUDAGraph()): {wait}")
    assert "operation not permitted when stream is capturing" in result.stderr


def test_tensors_on_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_memory_ends_where_a_cards_does():
    assert len(torch.empty(90 << 30, dtype=torch.uint8, device="cuda"))
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(96 << 30, dtype=torch.uint8, device="cuda")


def test_late_work_shows_a_missing_wait():
    code = """
torch.cuda.synchronize()
with torch.cuda.stream(side := torch.cuda.Stream()):
    x.add_(1)
early = x.tolist()
torch.cuda.current_stream().wait_stream(side)
print(early, x.tolist())
"""
    assert run(code, SIMCARD_LATE="1").stdout == "[1.0, 1.0] [2.0, 2.0]\n"
