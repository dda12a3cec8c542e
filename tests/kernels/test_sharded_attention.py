"""What uneven ranks and a sharded cache ask of the kernels."""

import pytest
import torch

from glm_server.kernels import samples
from glm_server.kernels.routing_rule import RoutingRule
from tests.kernels import oracles
from tests.kernels.oracles import TOLERANCE, assert_close, matrix_and_weights


@pytest.mark.slow
@pytest.mark.parametrize(("pieces", "ranks"), [(8, 3), (8, 6), (2, 3)])
def test_each_piece_of_a_chosen_expert_goes_to_one_rank(ops, device, pieces, ranks):
    logits, bias = torch.randn(5, 16, device=device), torch.zeros(16, device=device)
    ids, weights = (it.tolist() for it in ops.route(logits, bias, RoutingRule(3)))
    dealt = [{} for _ in logits]
    for rank in range(ranks):
        rule = RoutingRule(3, pieces=pieces, ranks=ranks, rank=rank)
        for token, *row in zip(
            dealt, *(it.tolist() for it in ops.route(logits, bias, rule)), strict=True
        ):
            token |= {own * ranks + rank: it for own, it in zip(*row, strict=True) if own >= 0}
    for token, *row in zip(dealt, ids, weights, strict=True):
        assert token == {
            e * pieces + p: it for e, it in zip(*row, strict=True) for p in range(pieces)
        }


@pytest.mark.slow
def test_a_token_may_have_more_routes_than_a_program_has_warps(ops, device, widest_dtype):
    shapes = (32, 256), (32, 256), (256, 32)
    parts, weights = zip(
        *(matrix_and_weights(ops, "Q8_0", 30, *it, device) for it in shapes), strict=True
    )
    x = torch.randn(1, 256, dtype=widest_dtype, device=device)
    ids, shares = samples.random_routes(1, 30, 21, device)
    ids[0, ::4] = ids[ids == 0] = -1
    parts[2].data[0].view(torch.uint8).fill_(255)  # NaN, in a matrix that no route names
    expected = oracles.experts(x, *weights, ids, shares, 2.5)
    assert_close(ops.experts(x, *parts, ids, shares, 2.5), expected, 2 * TOLERANCE[x.dtype])


@pytest.mark.parametrize(("shards", "tokens", "topk"), [(3, 2, 600), (2, 9, 20), (8, 2, 20)])
def test_attention_over_shards_equals_that_over_the_whole(
    ops, device, widest_dtype, shards, tokens, topk
):
    cache = torch.randn(12, 64, 576, dtype=widest_dtype, device=device)
    slots = torch.stack([torch.randperm(768)[:topk] for _ in range(tokens)]).int().to(device)
    slots[0, 1:] = -1  # so all but one shard own none of its keys
    queries = torch.randn(tokens, 3, 576, dtype=widest_dtype, device=device)
    unturned = (
        torch.cat([torch.ones(1, 32), torch.zeros(1, 32)], 1).to(device),
        slots[:, 0].long() * 0,
    )
    parts = []
    for shard in range(shards):
        own = torch.full((12, -(-64 // shards), 576), torch.nan, dtype=widest_dtype, device=device)
        own[:, : len(range(shard, 64, shards))] = cache[:, shard::shards]
        rows = ops.shard_rows_of(slots, shard, shards)
        assert ((rows[:, 1:] >= 0) <= (rows[:, :-1] >= 0)).all()
        parts.append(
            ops.attend_partial(*queries.split(512, 2), *unturned, own.flatten(0, 1), rows, 0.05)
        )
    values, weights = matrix_and_weights(ops, "Q8_0", 3, 32, 512, device)
    result = ops.merge_heads(*(torch.stack(it, 2) for it in zip(*parts, strict=True)), values)
    keys, slots = cache.flatten(0, 1)[slots].cpu().double(), slots.cpu()
    scores = (queries.cpu().double() @ keys.mT * 0.05).masked_fill(slots[:, None] < 0, -torch.inf)
    expected = torch.einsum("thc,hrc->thr", scores.softmax(2) @ keys[..., :512], weights)
    assert_close(result, expected, 2 * TOLERANCE[widest_dtype])
