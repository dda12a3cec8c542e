"""Dense layers and experts."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import samples
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import variants_of
from tests.kernels import oracles
from tests.kernels.oracles import TOLERANCE, assert_close, matrix_and_weights


def feed_forward(ops, device, stack, types=("Q4_K", "Q8_0", "Q5_0"), width=96, hidden=256):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    pairs = [
        matrix_and_weights(ops, name, stack, *shape, device)
        for name, shape in zip(types, shapes, strict=True)
    ]
    return zip(*pairs, strict=True)


@pytest.mark.parametrize("tokens", [0, 1, 9, 300])
def test_linear_joins_parts_of_different_types(ops, device, widest_dtype, tokens):
    sizes = {"Q5_K": 40, "Q8_0": 9, "F32": 16}
    pairs = [matrix_and_weights(ops, name, 1, rows, 512, device) for name, rows in sizes.items()]
    x = torch.randn(tokens, 1024, dtype=widest_dtype, device=device)[:, 512:]
    expected = x.cpu().double() @ torch.cat([weights[0] for _, weights in pairs]).T
    assert_close(ops.linear(x, [matrix for matrix, _ in pairs]), expected, TOLERANCE[x.dtype])


@pytest.mark.parametrize("tokens", [0, 2, 300])
def test_gated_mlp(ops, device, widest_dtype, tokens):
    parts, weights = feed_forward(ops, device, 1)
    x = torch.randn(tokens, 256, dtype=widest_dtype)
    expected = oracles.mlp(x.double(), *(stack[0] for stack in weights))
    assert_close(ops.gated_mlp(x.to(device), *parts), expected, 2 * TOLERANCE[x.dtype])


@pytest.mark.parametrize(
    ("tokens", "choices", "id_type"),
    [(0, 2, torch.int32), (1, 4, torch.int32), (2, 3, torch.int64), (21, 3, torch.int64)],
)
def test_experts_skip_padded_routes(ops, device, widest_dtype, tokens, choices, id_type):
    parts, weights = feed_forward(ops, device, 5)
    x = torch.randn(tokens, 256, dtype=widest_dtype, device=device)
    ids, shares = samples.random_routes(tokens, 5, choices, device)
    ids[:1, 1] = ids[1::2] = -1
    shares[ids < 0], x[1::2] = torch.nan, torch.nan
    before = x.clone()
    result = ops.experts(x, *parts, ids.to(id_type), shares, 2.5)
    assert_close(result, oracles.experts(x, *weights, ids, shares, 2.5), 2 * TOLERANCE[x.dtype])
    assert torch.equal(x.nan_to_num(), before.nan_to_num())


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "width"), [(1, 96), (2, 672), (11, 96)])
def test_the_shared_expert_is_added_unscaled(ops, device, widest_dtype, tokens, width):
    parts, weights = feed_forward(ops, device, 5)
    shared, own = feed_forward(ops, device, 1, ("Q6_K", "Q5_K", "Q8_0"), width)
    x = torch.randn(tokens, 256, dtype=widest_dtype, device=device)
    ids, shares = samples.random_routes(tokens, 5, 3, device)
    ids[0, 0] = -1
    expected = oracles.experts(x, *weights, ids, shares, 2.5)
    expected += oracles.mlp(x.cpu().double(), *(stack[0] for stack in own))
    result = ops.experts(x, *parts, ids, shares, 2.5, shared)
    assert_close(result, expected, 2 * TOLERANCE[x.dtype])


@pytest.mark.slow
def test_one_expert_may_get_every_token(triton_ops, device, widest_dtype):
    parts, weights = feed_forward(triton_ops, device, 6)
    x = torch.randn(300, 256, dtype=widest_dtype, device=device)
    ids, shares = torch.full((300, 1), 4, device=device), torch.rand(300, 1, device=device)
    result = triton_ops.experts(x, *parts, ids, shares, 1.0)
    assert_close(result, oracles.experts(x, *weights, ids, shares, 1.0), 2 * TOLERANCE[x.dtype])


@pytest.mark.parametrize(("routes", "size"), [(1, 8), (70, 8), (1500, 16), (5000, 4)])
def test_every_route_is_in_one_batch_of_its_expert(triton_ops, device, routes, size):
    from glm_server.kernels.triton.moe.route_groups import group_routes

    ids = (torch.rand(routes) ** 3 * 13).int() - 1
    ids[0] = 11
    batches, order = (part.tolist() for part in group_routes(ids.to(device), 13, size))
    found = []
    for expert, start, count in batches:
        if expert >= 0:
            assert 0 < count <= size
            found += [(route, expert) for route in order[start : start + count]]
    assert sorted(found) == [pair for pair in enumerate(ids.tolist()) if pair[1] >= 0]


def test_bf16_activations_keep_their_range(ops, device):
    matrix, weights = matrix_and_weights(ops, "Q4_K", 1, 16, 256, device)
    x = (torch.randn(2, 256) * 1e9).bfloat16()
    assert_close(ops.linear(x.to(device), [matrix]), x.double() @ weights[0].T, TOLERANCE[x.dtype])


@pytest.mark.slow
def test_work_is_cut_to_fit_the_scratch(triton_ops, device, widest_dtype, monkeypatch):
    from glm_server.kernels.triton.matmul import dense
    from glm_server.kernels.triton.moe import experts

    for module in dense, experts:
        monkeypatch.setattr(module, "MATMUL_SCRATCH_BYTES", 32 * 256 * widest_dtype.itemsize)
    parts, weights = feed_forward(triton_ops, device, 2, width=96)
    x = torch.randn(600, 256, dtype=widest_dtype, device=device)
    expected = x.cpu().double() @ torch.cat([weights[0][0], weights[1][0]]).T
    firsts = [replace(part, stack=1, data=part.data[:1]) for part in parts[:2]]
    assert_close(triton_ops.linear(x, firsts), expected, TOLERANCE[x.dtype])
    routes = samples.random_routes(17, 2, 2, device)
    result = triton_ops.experts(x[:17], *parts, *routes, 1.0)
    assert_close(result, oracles.experts(x[:17], *weights, *routes, 1.0), 2 * TOLERANCE[x.dtype])


def test_matrices_that_do_not_fit_are_refused(triton_ops, device, widest_dtype):
    (gate, up, down), _ = feed_forward(triton_ops, device, 1)
    x = torch.randn(1, 256, dtype=widest_dtype, device=device)
    with pytest.raises(ValueError, match="256 inputs for columns"):
        triton_ops.linear(x, [down])
    with pytest.raises(ValueError, match="do not fit together"):
        triton_ops.gated_mlp(x, gate, up, up)
    with pytest.raises(ValueError, match="take bf16 activations"):
        triton_ops.linear(x.half(), [gate])


@pytest.mark.slow
def test_split_k(triton_ops, device, widest_dtype, monkeypatch):
    from glm_server.kernels.triton.matmul import tile_table
    from glm_server.kernels.triton.matmul.tile import Tile

    monkeypatch.setattr(tile_table, "for_dense", lambda *_: Tile(16, 4, stages=4, split_k=2))
    sizes = {"Q5_K": 70, "Q8_0": 9, "IQ2_XXS": 16}
    pairs = [matrix_and_weights(triton_ops, name, 1, n, 1024, device) for name, n in sizes.items()]
    x = torch.randn(19, 1024, dtype=widest_dtype, device=device)
    expected = x.cpu().double() @ torch.cat([weights[0] for _, weights in pairs]).T
    assert_close(triton_ops.linear(x, [it for it, _ in pairs]), expected, TOLERANCE[x.dtype])


@pytest.mark.slow
@pytest.mark.parametrize("types", [("IQ2_XXS", "Q8_0", "IQ3_XXS"), ("IQ2_XS", "IQ2_S", "IQ3_S")])
@pytest.mark.parametrize("tokens", [1, 9])
def test_all_forms_of_a_codebook_give_the_same_bits(triton_ops, device, monkeypatch, types, tokens):
    from glm_server.kernels.triton.matmul import tile_table

    parts, weights = feed_forward(triton_ops, device, 2, types, 256)
    x = torch.randn(tokens, 256, dtype=torch.bfloat16, device=device)
    routes, usual = samples.random_routes(tokens, 2, 1, device), tile_table.for_experts
    result = triton_ops.experts(x, *parts, *routes, 1.0)
    assert_close(result, oracles.experts(x, *weights, *routes, 1.0), 2 * TOLERANCE[x.dtype])
    for form in "wide_grid", "shared_grid":
        changed = partial(lambda form, *it: replace(usual(*it), **{form: True}), form)
        monkeypatch.setattr(tile_table, "for_experts", changed)
        with recording(target_of(device)) as launches:
            triton_ops.experts(x, *parts, *routes, 1.0)
        variants = variants_of([it for it in launches if "TILE" in it.options], 120)
        assert len(variants) == 2
        for ptx in (variant.compile().asm["ptx"] for variant in variants):
            assert ("ld.global.nc.b32 word" in ptx) == (form == "shared_grid")  # the copy
        assert torch.equal(triton_ops.experts(x, *parts, *routes, 1.0), result)


@pytest.mark.slow
def test_a_layer_of_experts_at_the_size_of_one_rank_in_eight(triton_ops, device):
    # Only the chosen experts are filled; any other gives zeros.
    chosen, parts, weights = torch.tensor([0, 1, 77, 127, 128, 200, 254, 255]), [], []
    for name, shape in (("Q4_K", (256, 6144)), ("Q4_K", (256, 6144)), ("Q5_K", (6144, 256))):
        blocks = samples.random_blocks(QUANT_TYPES[name], len(chosen), *shape, "cpu")
        parts.append(triton_ops.allocate(QUANT_TYPES[name], 256, *shape, device))
        for expert, matrix in zip(chosen.tolist(), blocks.to(device).split(1), strict=True):
            triton_ops.fill(parts[-1], expert, 0, matrix)
        weights.append(oracles.decoded(name, blocks).double())
    for tokens in (1, 9):  # routes one by one, and grouped
        x = torch.randn(tokens, 6144, dtype=torch.bfloat16, device=device)
        picks, shares = samples.random_routes(tokens, len(chosen), 8, device)
        result = triton_ops.experts(x, *parts, chosen.to(picks)[picks.long()], shares, 2.5)
        expected = oracles.experts(x, *weights, picks, shares, 2.5)
        assert_close(result, expected, 2 * TOLERANCE[x.dtype])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 300])
def test_nvfp4_has_a_scale_for_each_matrix(ops, device, widest_dtype, tokens):
    def scaled(stack):
        parts, weights = feed_forward(ops, device, stack, ["NVFP4"] * 3, width=128)
        scales = torch.rand(3, stack) + 0.2
        parts = [replace(it, scales=own.to(device)) for it, own in zip(parts, scales, strict=True)]
        return parts, [it * own[:, None, None] for it, own in zip(weights, scales, strict=True)]

    (parts, weights), (shared, own) = scaled(5), scaled(1)
    x = torch.randn(tokens, 256, dtype=widest_dtype, device=device)
    routes = samples.random_routes(tokens, 5, 3, device)
    expected = oracles.experts(x, *weights, *routes, 2.5)
    expected += oracles.mlp(x.cpu().double(), *(stack[0] for stack in own))
    assert_close(ops.experts(x, *parts, *routes, 2.5, shared), expected, 2 * TOLERANCE[x.dtype])
    assert_close(ops.dequantize(parts[0], x.dtype), weights[0], TOLERANCE[x.dtype])
    rows = ops.embed(torch.arange(3, device=device), shared[0], x.dtype)
    assert_close(rows, own[0][0, :3], TOLERANCE[x.dtype])
