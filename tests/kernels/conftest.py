"""Kernels run compiled where there is a GPU, and interpreted where there is none."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def device():
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(device, monkeypatch):
    """Fresh memory holds NaN, so an element that no program wrote cannot pass by luck."""
    import torch

    if device.type == "cpu":  # first, since torch imports Triton below
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def triton_ops(device):
    import triton

    from glm_server.kernels.ops import load_ops

    if device.type == "cpu" and isinstance(triton.language.sum, triton.JITFunction):
        pytest.fail("an earlier test imported Triton to compile; run tests/kernels on its own")
    return load_ops("triton")


@pytest.fixture(params=["torch", "triton"])
def ops(request):
    from glm_server.kernels.ops import load_ops

    return load_ops("torch") if request.param == "torch" else request.getfixturevalue("triton_ops")


@pytest.fixture
def exact_dtype(device):
    """The widest type that the matmuls take here."""
    import torch

    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.fixture
def python():
    """Runs code in a process of its own, whose Triton compiles unless told otherwise."""

    def run(*arguments, **variables):
        env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        env |= {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
        result = subprocess.run(
            [sys.executable, *arguments], env=env, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
