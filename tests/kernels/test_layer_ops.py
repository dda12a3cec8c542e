"""The ops between a layer's matmuls, and the fused ones, against their steps in float64."""

import pytest
import torch

from glm_server.kernels import samples
from glm_server.kernels.routing_rule import RoutingRule
from tests.kernels import oracles
from tests.kernels.oracles import TOLERANCE, assert_close, matrix_and_weights


@pytest.mark.parametrize(("tokens", "with_residual"), [(0, True), (3, True), (1, False), (9, True)])
def test_add_norm_and_its_projection(ops, device, widest_dtype, tokens, with_residual):
    x, residual = torch.randn(2, tokens, 320, device=device).to(widest_dtype)
    weight, projection = torch.randn(320, device=device), torch.randn(37, 320, device=device)
    normed, total, projected = ops.add_norm(
        x, residual if with_residual else None, weight, 0.1, projection
    )
    assert torch.equal(total, x + residual if with_residual else x)
    assert_close(normed, oracles.rms_norm(total, weight, 0.1), TOLERANCE[x.dtype])
    assert_close(projected, normed.cpu().double() @ projection.cpu().double().T, 1e-5)


@pytest.mark.parametrize(
    "rule", [RoutingRule(5), RoutingRule(24, normalized=False), RoutingRule(3, 4, 2)], ids=str
)
def test_route(ops, device, rule):
    logits, bias = torch.randn(40, 24, device=device), torch.randn(24, device=device) / 4
    ids, weights = ops.route(logits, bias, rule)
    for token, row in enumerate(logits):
        expected_ids, expected_weights = oracles.route(row, bias, rule)
        assert ids[token].tolist() == expected_ids
        assert_close(weights[token], expected_weights, 1e-6)


@pytest.mark.parametrize("value", [0.0, torch.nan, -torch.nan, -torch.inf])
@pytest.mark.parametrize("rule", [RoutingRule(3), RoutingRule(3, 4, 2)], ids=str)
def test_ties_and_a_graphs_padding_still_name_real_experts(ops, device, rule, value):
    logits = torch.full((2, 24), value, device=device)
    ids, _ = ops.route(logits, torch.zeros(24, device=device), rule)
    assert ids.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.uint8])
def test_split_latents(ops, device, cache_dtype):
    latents = torch.randn(5, 96 + 576, device=device)
    norms = torch.randn(96, device=device), torch.randn(512, device=device)
    cos_sin, cache = (
        samples.rope_table(99, device),
        samples.empty_latent_cache(9, cache_dtype, device),
    )
    positions, slots = torch.tensor([[98, 0, 7, 8, 9], [8, 2, 1, 5, 6]], device=device)
    query = ops.split_latents(latents, norms, 0.1, cos_sin, positions, cache, slots)
    assert_close(query, oracles.rms_norm(latents[:, :96], norms[0], 0.1), 1e-6)
    expected = torch.zeros(9, 576, dtype=torch.float64)
    expected[slots.cpu(), :512] = oracles.rms_norm(latents[:, 96:608], norms[1], 0.1)
    expected[slots.cpu(), 512:] = oracles.rotated(latents[:, 608:], cos_sin[positions])
    # e4m3 keeps three bits of a value.
    assert_close(
        oracles.latent_rows(cache), expected, 2**-5 if cache_dtype == torch.uint8 else 1e-6
    )


@pytest.mark.parametrize("tokens", [0, 3, 20, 300])
def test_per_head(ops, device, widest_dtype, tokens):
    stack, weights = matrix_and_weights(ops, "Q8_0", 3, 40, 192, device)
    x = torch.randn(tokens, 3, 256, dtype=widest_dtype, device=device)[..., :192]
    expected = torch.einsum("thc,hrc->thr", x.cpu().double(), weights)
    assert_close(ops.per_head(x, stack), expected, TOLERANCE[x.dtype])


@pytest.mark.parametrize(("tokens", "topk"), [(1, 1024), (2, 600), (2, 16), (9, 16)])
def test_attend_rotates_merges_and_expands(ops, device, widest_dtype, tokens, topk):
    stack, weights = matrix_and_weights(ops, "Q8_0", 2, 40, 512, device)
    cache, cos_sin = (
        samples.random_latent_cache(99, widest_dtype, device),
        samples.rope_table(99, device),
    )
    query = torch.randn(tokens, 2, 576, dtype=widest_dtype, device=device)
    slots = torch.randint(99, (tokens, topk), dtype=torch.int32, device=device)
    slots[0, topk // 3 :] = -1  # some splits are empty
    positions = torch.randint(99, (tokens,), device=device)
    result = ops.attend(*query.split(512, 2), cos_sin, positions, cache, slots, 0.1, stack)
    turned = oracles.rotated(query[..., 512:], cos_sin[positions, None])
    whole = torch.cat([query[..., :512].cpu().double(), turned], 2)
    attended = oracles.attention(whole, oracles.latent_rows(cache), slots, 0.1)
    assert_close(
        result, torch.einsum("thc,hrc->thr", attended, weights), 2 * TOLERANCE[widest_dtype]
    )
