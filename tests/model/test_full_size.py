"""GLM-5.2 on the meta device: what a rank holds, and what it launches."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glm_server.checkpoint.model import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.collectives import Alone
from glm_server.model.loading import Loader
from glm_server.model.matrices import read_matrices
from glm_server.model.paged_cache import PagedCache
from glm_server.model.step import Stream
from tests.support.probes import bytes_under
from tests.support.servers import run_cli

META = torch.device("meta")


@pytest.fixture(scope="module")
def model(hollow):
    return open_model(hollow)


@pytest.mark.parametrize("cards", ["4x96GiB", "8x96GiB", "3x96GiB", "6x48GiB"])
def test_it_takes_every_tensor_and_the_planned_bytes(hollow, model, cards):
    plan = json.loads(run_cli("plan", hollow, "--gpus", cards, "--json").stdout)
    assert plan["fits"]
    assert plan["tp"] * plan["pp"] == int(cards[0])
    taken = set()

    def read(placements, *rest):
        taken.update(part.tensor.name for each in placements for part in each.slices)
        return read_matrices(placements, *rest)

    tp = plan["tp"]
    loader = Loader(
        model, load_ops("triton"), META, torch.bfloat16, 64, Alone(tp, tp - 1), read=read
    )
    for stage in plan["stages"]:
        first, last = stage["layers"]
        assert bytes_under(loader.decoder(range(first, last + 1))) == stage["weight_bytes"]
    assert sorted([*taken, *model.skipped]) == sorted(model.tensors)
    assert len(model.tensors) == 1809


class TorchLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("tokens", [1, 4, 8])
@pytest.mark.parametrize(("layer", "most"), [(7, 12), (6, 18)], ids=["sharing", "indexing"])
def test_all_launches_of_a_layer_of_experts(model, tokens, layer, most):
    from glm_server.kernels.triton_ops.launch import Target, recording

    loader = Loader(model, load_ops("triton"), META, torch.bfloat16, 8192, Alone(8))
    decoder = loader.decoder(range(layer, layer + 1))
    each = torch.zeros(tokens, dtype=torch.int64, device=META)
    step = PagedCache(decoder, tokens, 8192, torch.bfloat16, META).step(each, each)
    x = torch.empty(tokens, 6144, dtype=torch.bfloat16, device=META)
    chosen = torch.empty(tokens, 2048, dtype=torch.int32, device=META)
    with recording(Target("RTX PRO 6000", 120, 188)) as ours, TorchLaunches() as torchs:
        decoder(Stream(x, x, chosen, chosen), step)
    assert 8 < len(ours) + len(torchs.names) <= most, ([it.name for it in ours], torchs.names)
