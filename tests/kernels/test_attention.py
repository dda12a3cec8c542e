"""The latent cache and sparse attention."""

import pytest
import torch

from glm_server.kernels import samples
from tests.kernels import oracles
from tests.kernels.oracles import assert_close
from tests.kernels.storing import store_rows

BF16, FP8 = torch.bfloat16, torch.uint8
ROUNDED = {torch.float32: 5e-6, BF16: 4e-3}
both_caches = pytest.mark.parametrize("cache_dtype", [BF16, FP8])


def attend(ops, query, cache, slots):
    """With the strides that sglang's model passes."""
    q_latent = query[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    return ops.sparse_attention(q_latent, query[..., 512:], cache, slots, 1 / 16)


def check(ops, query, cache, slots):
    expected = oracles.attention(query, oracles.latent_rows(cache), slots, 1 / 16)
    result = attend(ops, query, cache, slots)
    assert result.is_contiguous()
    assert_close(result, expected, ROUNDED[query.dtype])
    return result


@both_caches
@pytest.mark.parametrize("tokens", [0, 131])
def test_stored_rows_read_back(ops, device, cache_dtype, tokens):
    cache = samples.empty_latent_cache(200, cache_dtype, device)
    rows = (torch.randn(tokens, 576) * torch.logspace(-4, 3, 576)).bfloat16()
    rows[:1, :128] = 0
    slots = torch.randperm(199)[:tokens] + 1
    slots[1::7] = 0  # padding
    store_rows(ops, cache, slots, rows)
    stored, expected = oracles.latent_rows(cache), torch.zeros(200, 576, dtype=torch.float64)
    expected[slots[slots > 0]] = rows[slots > 0].double()
    assert torch.equal(stored[:, 512:], expected[:, 512:])
    peaks = expected[:, :512].view(200, 4, 128).abs().amax(2).repeat_interleave(128, 1)
    half_a_step = torch.maximum(expected[:, :512].abs() / 16, peaks / 448 / 1024) * 1.001
    assert ((stored - expected)[:, :512].abs() <= half_a_step * (cache_dtype == FP8)).all()


def test_fp8_rows_round_as_torch_does(triton_ops, device):
    cache = samples.empty_latent_cache(2, FP8, device)
    values = oracles.e4m3_values(torch.arange(127)).float()
    halfway = (values[1:] + values[:-1]) / 2
    groups = [
        torch.cat([part, torch.full((128 - len(part),), 448.0)])
        for part in (values, -halfway, halfway * 1.001, halfway * 0.999)
    ]
    row = torch.cat(groups)[None]
    store_rows(triton_ops, cache, torch.tensor([1]), torch.cat([row, row[:, :64]], 1))
    scales = cache[1:, 512:528].view(torch.float32).cpu().repeat_interleave(128, 1)
    assert torch.equal(cache[1:, :512].cpu(), (row / scales).to(torch.float8_e4m3fn).view(FP8))


@both_caches
@pytest.mark.parametrize(
    ("tokens", "heads", "topk"), [(0, 8, 16), (1, 8, 2048), (2, 1, 700), (5, 16, 16), (2, 40, 33)]
)
def test_attention_in_bf16(ops, device, cache_dtype, tokens, heads, topk):
    cache = samples.random_latent_cache(300, cache_dtype, device)
    slots = torch.randint(300, (tokens, topk), dtype=torch.int32, device=device)
    check(ops, torch.randn(tokens, heads, 576, dtype=BF16, device=device), cache, slots)


def test_attention_in_the_widest_type(ops, device, widest_dtype):
    cache = samples.random_latent_cache(300, widest_dtype, device)
    slots = torch.randint(300, (5, 600), dtype=torch.int32, device=device)
    check(ops, torch.randn(5, 4, 576, dtype=widest_dtype, device=device), cache, slots)


@both_caches
@pytest.mark.parametrize("repeats", [1, 2])
def test_absent_slots_read_nothing(ops, device, cache_dtype, repeats):
    """NaN fills every row that was not chosen, slot 0 and the last among them."""
    cache = samples.random_latent_cache(128, cache_dtype, device)
    cache[:40] = cache[90:] = 0xFF if cache_dtype == FP8 else torch.nan
    slots = torch.randint(40, 90, (4, 600), dtype=torch.int32, device=device)
    slots[0, :550] = slots[1, 3:] = slots[2, ::2] = slots[3] = -1
    query = torch.randn(4, 8, 576, dtype=BF16, device=device)
    for rows in torch.arange(4).split(repeats**2):  # alone, a token's keys are split
        result = check(ops, query[rows], cache, slots[rows])
    assert not result[-1].any()


def test_slots_past_a_row_are_not_used(ops, device):
    cache = samples.random_latent_cache(64, BF16, device)
    slots = torch.arange(42, dtype=torch.int32, device=device).view(2, 21)
    query = torch.randn(2, 8, 576, dtype=BF16, device=device)
    cache[21:] = torch.nan
    check(ops, query[:1], cache, slots[:1])


@pytest.mark.parametrize("size", [1e-7, 1e5])
def test_fp8_attention_is_not_limited_to_the_range_of_fp16(ops, device, size):
    cache, rows = samples.empty_latent_cache(64, FP8, device), torch.randn(64, 576, device=device)
    rows[:, :512] *= size
    store_rows(ops, cache, torch.arange(64), rows)
    query = torch.randn(2, 8, 576, device=device)
    query[..., :512] /= size
    check(ops, query.bfloat16(), cache, torch.arange(64, device=device).int().view(2, 32))


def test_a_never_written_fp8_row_gives_zeros(ops, device):
    """What a padded row of a captured batch attends to."""
    cache, slots = (
        samples.empty_latent_cache(4, FP8, device),
        torch.full((1, 32), -1, device=device),
    )
    slots[0, 0] = 0
    assert not attend(
        ops, torch.randn(1, 8, 576, dtype=BF16, device=device), cache, slots.int()
    ).any()
