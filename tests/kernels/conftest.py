"""The Triton kernels run compiled, on a GPU or a simulated card. The reference runs on the CPU."""

import pytest
import torch

from glm_server.kernels.ops import load_ops


def _is_reference(request):
    return (
        getattr(request.node, "callspec", None)
        and request.node.callspec.params.get("ops") == "torch"
    )


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fresh memory holds NaN, so an element that no program wrote cannot pass by luck."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def device(request):
    if _is_reference(request):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.fail("this test needs a card; with none, run pytest through `just simulate`")
    return torch.device("cuda", 0)


@pytest.fixture
def widest_dtype(request):
    """Of activations."""
    return torch.float32 if _is_reference(request) else torch.bfloat16


@pytest.fixture
def triton_ops():
    return load_ops("triton")


@pytest.fixture(params=["torch", "triton"])
def ops(request):
    return load_ops(request.param)
