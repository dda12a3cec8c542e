"""What only compiled code shows. The simulator fails a launch at any fault or hazard."""

import itertools

import pytest
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.diagnostics.selftest.kernel_cases import Sizes, all_cases
from glm_server.kernels import samples
from glm_server.kernels.ops import Ops, load_ops
from glm_server.kernels.routing_rule import RoutingRule

pytestmark = pytest.mark.gpu_path
CARD = torch.device("cuda", 0)
SMALL_SIZES = Sizes(256, 256, 8, 32, (1, 9), (1, 2, 5, 9, 13), (1, 2, 5, 9), (5, 1, 3))
# Both signs, and payloads that an addition would change.
_NANS = torch.tensor([0x7FC00000, 0x7FFFFFFF, 0x7F800001, -1, -0x400000]).int().view(torch.float32)
SPOILS = {
    "all NaN": (_NANS, 1.0),
    "some NaN": (_NANS, 0.01),
    "some Inf": (torch.tensor([torch.inf, -torch.inf]), 0.01),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoiled(values, spoil):
    bad, share = SPOILS[spoil]
    picks = bad[torch.randint(len(bad), values.shape)].to(values.dtype)
    return picks.where(torch.rand(values.shape) < share, values.cpu()).to(CARD)


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("rows", [2, 9], ids=["radix", "tournament"])
def test_top_k_writes_a_whole_selection_whatever_the_scores(rows, spoil):
    from glm_server.kernels.triton.indexer.top_k import top_k

    selection = torch.full((rows, 16), 1 << 30, dtype=torch.int32, device=CARD)
    last = torch.full((rows,), 1100, device=CARD)
    top_k(spoiled(torch.randn(rows, 1104), spoil), last, selection)
    for row in selection.tolist():
        assert row == sorted(set(row) & set(range(1101)))


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("rule", [RoutingRule(8), RoutingRule(8, 8, 3)], ids=["plain", "groups"])
def test_the_router_chooses_real_experts_whatever_the_logits(rule, spoil):
    bias = torch.randn(256).to(CARD)
    ids, _ = load_ops("triton").route(spoiled(torch.randn(9, 256), spoil), bias, rule)
    for row in ids.tolist():
        assert len(set(row) & set(range(256))) == 8


def test_the_self_checks_router_does_not_race_with_its_bias():
    for case in (it for it in all_cases(CARD, SMALL_SIZES) if it.name.startswith("route")):
        inputs = case.make_inputs()
        results = (case.run(load_ops(kind), *inputs) for kind in ("triton", "torch"))
        assert case.error(*results) <= case.tolerance


class _Watched:
    """Notes which ops are called, and holds the indices that they return within their ranges."""

    def __init__(self):
        self.called = set()

    def __getattr__(self, name):
        def call(*arguments):
            self.called.add(name)
            result = getattr(load_ops("triton"), name)(*arguments)
            if name == "select_keys":
                assert ((result >= -1) & (result <= arguments[3][:, None])).all()
            return result

        return call


@pytest.mark.gpu_path_full
def test_nan_and_inf_pass_through_every_op():
    ops = _Watched()
    for case, spoil in itertools.product(all_cases(CARD, SMALL_SIZES), SPOILS):
        inputs = [spoiled(it, spoil) if it.is_floating_point() else it for it in case.make_inputs()]
        case.run(ops, *inputs).cpu()
    assert ops.called == {name for name in vars(Ops) if not name.startswith("_")}


def _experts(kind, tokens):
    shapes = (256, 1024), (256, 1024), (1024, 256)
    blocks = [samples.random_blocks(QUANT_TYPES[kind], 4, *shape, CARD) for shape in shapes]
    x, routes = (
        torch.randn(tokens, 1024).bfloat16().to(CARD),
        samples.random_routes(tokens, 4, 2, CARD),
    )
    return lambda ops: ops.experts(
        x, *(samples.loaded(ops, QUANT_TYPES[kind], it) for it in blocks), *routes, 2.5
    )


def _dense(kind, tokens):
    blocks = samples.random_blocks(QUANT_TYPES[kind], 1, 200, 2048, CARD)
    x = torch.randn(tokens, 2048).bfloat16().to(CARD)
    return lambda ops: ops.linear(x, [samples.loaded(ops, QUANT_TYPES[kind], blocks)])


def _tuned(*values, is_quick=False):
    marks = () if is_quick else pytest.mark.gpu_path_full
    return pytest.param(*values, marks=marks, id="-".join(map(str, values[1:])))


_GRIDS = "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M"


@pytest.mark.parametrize(
    ("make", "kind", "tokens", "field", "value"),
    [
        *(
            _tuned(_experts, kind, n, "shared_grid", True, is_quick=(kind, n) == ("IQ3_S", 150))
            for kind, n in itertools.product(_GRIDS, (1, 150))
        ),
        *(_tuned(_experts, kind, 1, "wide_grid", True) for kind in ("IQ2_XXS", "IQ3_XXS")),
        _tuned(_experts, "Q4_K", 1, "ahead", 16),
        _tuned(_experts, "Q4_K", 150, "tokens", 64),
        _tuned(_dense, "Q8_0", 1, "ahead", 16),
        _tuned(_dense, "Q8_0", 29, "split_k", 4),
    ],
)
def test_a_tile_that_only_the_tuner_chooses(make, kind, tokens, field, value):
    from glm_server.bench.kernels.tune import candidates
    from glm_server.kernels.triton.matmul import tuned_tiles
    from glm_server.kernels.triton.runtime.launch import recording, target_of

    run, ops = make(kind, tokens), load_ops("triton")
    with recording(target_of(CARD)), tuned_tiles.trying({}) as asked:
        run(ops)
    tiles = {
        work.key: candidate
        for work, tile in asked
        for candidate in candidates(work, tile)
        if getattr(candidate, field, None) == value
    }
    assert tiles
    with tuned_tiles.trying(tiles):
        assert samples.relative_error(run(ops), run(load_ops("torch"))) <= 1e-2
