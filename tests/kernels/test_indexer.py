"""The index cache, the scores and top-k."""

import pytest
import torch

from glm_server.kernels import samples
from tests.kernels import oracles
from tests.kernels.oracles import assert_close

LENGTH = 1280
# Only the reference has fp32 keys, for exact comparison on a CPU.
each_cache = pytest.mark.parametrize(
    ("ops", "fp8"), [("torch", False), ("torch", True), ("triton", True)], indirect=["ops"]
)


def index_cache(fp8, device):
    pages = 3 * LENGTH // 64 + 1
    return (
        samples.random_index_cache(pages, device)
        if fp8
        else torch.randn(pages, 8192, device=device)
    )


def select(ops, device, cache, positions, requests, max_length, topk=16):
    """The selection, and each token's scores in float64."""
    table, cos_sin = samples.scattered_pages(3, LENGTH, "cpu"), samples.rope_table(LENGTH, "cpu")
    queries, weights = (
        torch.randn(len(positions), 32, 128).bfloat16(),
        torch.randn(len(positions), 32),
    )
    positions, requests = torch.tensor(positions).long(), torch.tensor(requests).long()
    keys, scores = oracles.index_keys(cache), []
    for query, weight, position, request in zip(queries, weights, positions, requests, strict=True):
        query = oracles.rotated(query, cos_sin[position])
        if cache.dtype == torch.uint8:
            scale = query.abs().amax(1, keepdim=True) / 448
            query = (query / scale).float().to(torch.float8_e4m3fn).double() * scale
        seen = keys[table[request, : position + 1].long()]
        scores.append(weight.double() * 32**-0.5 @ (query @ seen.T * 128**-0.5).relu())
    inputs = (
        part.to(device) for part in (queries, weights, cos_sin, positions, cache, table, requests)
    )
    return ops.select_keys(*inputs, max_length, topk).tolist(), scores


@each_cache
@pytest.mark.parametrize("tokens", [0, 150])
def test_keys_are_normed_rotated_and_stored(ops, device, fp8, tokens):
    cache = torch.zeros_like(index_cache(fp8, device))
    keys, (weight, bias) = torch.randn(tokens, 160)[:, :128] * 3 + 1, torch.randn(2, 128)
    slots, positions = torch.randperm(3 * LENGTH)[:tokens], torch.randint(LENGTH, (tokens,))
    slots[1::7] = 0  # padding
    cos_sin = samples.rope_table(LENGTH, "cpu")
    ops.store_index_keys(
        cache, *(part.to(device) for part in (slots, keys, weight, bias, cos_sin, positions))
    )
    centred = keys.double() - keys.double().mean(1, keepdim=True)
    normed = centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt() * weight + bias
    stored = oracles.index_keys(cache)
    expected = torch.zeros_like(stored).index_copy(
        0, slots, oracles.rotated(normed, cos_sin[positions])
    )
    expected[0] = 0
    assert_close(stored, expected, 2**-5 if fp8 else 1e-6)


@each_cache
@pytest.mark.parametrize(
    ("positions", "requests"),
    [
        ([], []),
        ([1279, 15, 16, 0], [1, 2, 0, 0]),
        ([*range(20), *range(630, 645), 64, 0, 0], [2] * 20 + [0] * 15 + [1, 0, 0]),
    ],
    ids=["empty", "decode with a padded row", "prompts side by side"],
)
def test_selection_is_the_best_of_what_a_token_sees(ops, device, fp8, positions, requests):
    cache = index_cache(fp8, device)
    cache[0] = 0xFF if fp8 else torch.nan
    selection, scores = select(
        ops, device, cache, positions, requests, max(positions, default=0) + 1
    )
    assert selection == [oracles.best(row, 16) for row in scores]


def test_a_loose_bound_on_the_length_changes_nothing(ops, device):
    selection, scores = select(ops, device, index_cache(True, device), [700, 3], [0, 1], 1 << 20)
    assert selection == [oracles.best(row, 16) for row in scores]


def test_equal_keys_go_to_the_lowest_positions(ops, device):
    cache = torch.zeros_like(index_cache(True, device))
    assert select(ops, device, cache, [900], [1], 901)[0] == [list(range(16))]


def test_rows_are_scored_a_few_at_a_time(triton_ops, device, monkeypatch):
    from glm_server.kernels.triton.indexer import selection as indexer

    monkeypatch.setattr(indexer, "INDEXER_SCRATCH_BYTES", 3 * 7 * 128)
    cache = index_cache(True, device)
    selection, scores = select(triton_ops, device, cache, range(100, 108), [1] * 8, 108)
    assert selection == [oracles.best(row, 16) for row in scores]


SCORES = {
    "normal": torch.randn,
    "all equal": torch.ones,
    "few values": lambda count: torch.randint(-1, 2, (count,)).float(),
    "neighbouring floats": lambda count: 1 + torch.randint(9, (count,)) * 2.0**-23,
    "zeros of both signs": lambda count: torch.randn(count) * 0,
    "every size": lambda count: torch.randn(count) * 10 ** (torch.rand(count) * 60 - 30),
    "infinite": lambda count: (
        torch.randn(count).div(3).trunc().sign().mul(torch.inf).nan_to_num(0, torch.inf, -torch.inf)
    ),
    "rising": lambda count: torch.arange(count).float(),
}


@pytest.fixture(params=[0, 8], ids=["tournament", "radix"])
def either_top_k(request, triton_ops, monkeypatch):
    from glm_server.kernels.triton.indexer import top_k

    monkeypatch.setattr(top_k, "_MOST_SPREAD_ROWS", request.param)


def check_top_k(device, make, lengths, topk):
    from glm_server.kernels.triton.indexer.top_k import top_k

    scores = torch.full((len(lengths), (max(lengths) + 31) // 16 * 16), torch.inf)
    for row, length in zip(scores, lengths, strict=True):
        row[:length] = make(length)
    selection = torch.empty(len(lengths), topk, dtype=torch.int32, device=device)
    top_k(scores.to(device), torch.tensor(lengths, device=device) - 1, selection)
    expected = [
        oracles.best(row[:length], topk) for row, length in zip(scores, lengths, strict=True)
    ]
    assert selection.tolist() == expected


@pytest.mark.parametrize("kind", SCORES)
def test_top_k_is_exact(either_top_k, device, kind):
    check_top_k(device, SCORES[kind], [1, 24, 25, 512, 513, 1100], 24)


@pytest.mark.slow
def test_top_k_at_full_size(either_top_k, device):
    check_top_k(device, lambda count: torch.randn(count).bfloat16().float(), [140_000, 2049], 2048)


def test_nan_scores_still_give_distinct_positions(either_top_k, device):
    from glm_server.kernels.triton.indexer.top_k import top_k

    scores = torch.full((1, 608), torch.nan, device=device)
    scores[0, ::2] *= -1
    selection = torch.empty(1, 16, dtype=torch.int32, device=device)
    top_k(scores, torch.tensor([599], device=device), selection)
    assert len(set(selection[0].tolist()) & set(range(600))) == 16


def test_locate_keeps_padding(ops, device):
    table = samples.scattered_pages(3, 128, device)
    selection = torch.tensor(
        [[0, 127, -1], [-1, -1, -1], [64, 65, 5]], dtype=torch.int32, device=device
    )
    slots = ops.locate(selection, table, torch.tensor([2, 0, 1], device=device))
    expected = [[*table[2, [0, 127]].tolist(), -1], [-1] * 3, table[1, [64, 65, 5]].tolist()]
    assert slots.tolist() == expected
