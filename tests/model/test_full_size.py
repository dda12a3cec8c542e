"""GLM-5.2 on the meta device: what a rank holds, and what it launches."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.collectives import SingleRank
from glm_server.model.loading import Loader
from glm_server.model.matrices import read_matrices
from glm_server.model.standalone.paged_cache import PagedCache
from glm_server.model.step import LayerState
from glm_server.planning.placement import place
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
    loader = Loader(model, load_ops("triton"), META, torch.bfloat16, 64, SingleRank(tp), read=read)
    for stage in plan["stages"]:
        first, last = stage["layers"]
        assert bytes_under(loader.decoder(range(first, last + 1))) == stage["weight_bytes"]
    assert sorted([*taken, *model.skipped]) == sorted(model.tensors)
    assert len(model.tensors) == 1809


@pytest.mark.parametrize("tp", [3, 5, 6, 7])
def test_uneven_ranks_share_every_weight_evenly(model, tp):
    boxes, sizes = defaultdict(list), []
    for rank in range(tp):
        loader = Loader(model, load_ops("triton"), META, torch.bfloat16, 64, SingleRank(tp, rank))
        sizes.append(bytes_under(loader.decoder()))
        for part in (part for each in place(model, tp, rank) for part in each.slices):
            boxes[part.tensor.name].append(part)
    assert max(sizes) == sizes[0] < 1.03 * min(sizes)
    assert boxes.keys() == model.tensors.keys() - model.skipped.keys()
    for name, parts in boxes.items():
        if not re.search("attn_q_a|attn_kv_a|norm|indexer|gate_inp|probs", name):  # those repeat
            assert_covers_once(parts)


def assert_covers_once(parts):
    """Boxes that differ, tile one direction of each matrix, and leave out no weight."""
    found = defaultdict(list)
    for part in parts:
        for matrix, row, column in map(part.corner, range(part.stack)):
            rows = min(len(part.rows), part.matrix_rows - row)
            found[matrix].append((row, column, rows, len(part.columns)))
    assert len(found) == parts[0].matrices_in_tensor
    whole = parts[0].matrix_rows, parts[0].tensor.shape[-1]
    for boxes in {tuple(sorted(it)) for it in found.values()}:
        axis = int(boxes[0][2] == whole[0])
        assert [0, *accumulate(box[2 + axis] for box in boxes)] == [
            *(box[axis] for box in boxes),
            whole[axis],
        ]
        assert {(box[1 - axis], box[3 - axis]) for box in boxes} == {(0, whole[1 - axis])}


def test_the_busiest_of_six_ranks_reads_about_a_sixth(model):
    torch.manual_seed(0)
    logits, read = torch.randn(4000, 256), []
    for rank in range(6):
        loader = Loader(model, load_ops("triton"), META, torch.bfloat16, 64, SingleRank(6, rank))
        (layer,) = loader.decoder(range(7, 8)).layers
        ids, _ = load_ops("torch").route(logits, torch.zeros(256), layer.routing)
        read.append((ids >= 0).sum(1) * layer.feed_forward.experts[0].rows)
    assert (sum(read) == 8 * 2048).all()
    assert torch.stack(read).amax(0).float().mean() < 0.21 * 8 * 2048


class TorchLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def launches_of(model, layers, tokens, is_prefill=False):
    """The decoder, and for one step on SM120 its own launches and the names of torch's."""
    from glm_server.kernels.triton.runtime.launch import Target, recording

    loader = Loader(model, load_ops("triton"), META, torch.bfloat16, 8192, SingleRank(8))
    decoder = loader.decoder(layers)
    each = torch.zeros(tokens, dtype=torch.int64, device=META)
    step = PagedCache(decoder, tokens, 8192, torch.bfloat16, META).step(each, each)
    x = torch.empty(tokens, 6144, dtype=torch.bfloat16, device=META)
    chosen = torch.empty(tokens, 2048, dtype=torch.int32, device=META)
    with recording(Target("RTX PRO 6000", 120, 188)) as ours, TorchLaunches() as torchs:
        decoder(LayerState(x, x, chosen, chosen), replace(step, is_prefill=is_prefill))
    return decoder, ours, torchs.names


@pytest.mark.parametrize("tokens", [1, 4, 8])
@pytest.mark.parametrize(("layer", "most"), [(7, 12), (6, 18)], ids=["sharing", "indexing"])
def test_all_launches_of_a_layer_of_experts(model, tokens, layer, most):
    _, ours, torchs = launches_of(model, range(layer, layer + 1), tokens)
    assert 8 < len(ours) + len(torchs) <= most, ([it.name for it in ours], torchs)


@pytest.mark.parametrize(
    ("setting", "is_prefill", "prefetches"),
    [("1", False, True), ("1", True, False), ("0", False, False), (None, False, False)],
)
def test_decoding_prefetches_if_asked(model, monkeypatch, setting, is_prefill, prefetches):
    monkeypatch.delenv("GLM_SERVER_PREFETCH", raising=False)
    if setting:
        monkeypatch.setenv("GLM_SERVER_PREFETCH", setting)
    decoder, ours, _ = launches_of(model, range(7, 9), 1, is_prefill)
    first, second = decoder.layers
    upcoming = first.feed_forward.router, second.attention.q_a.data, second.feed_forward.router
    fetched = [id(it.args[0]) for it in ours if it.name.startswith("prefetch ")]
    assert fetched == (list(map(id, upcoming)) if prefetches else [])
