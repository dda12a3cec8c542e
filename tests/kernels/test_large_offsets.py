"""Addresses past 2**31 elements. The memory between the rows in use is never touched."""

import pytest
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import samples
from glm_server.kernels.matrix import PackedMatrix
from tests.kernels import oracles
from tests.kernels.oracles import TOLERANCE, assert_close
from tests.kernels.storing import store_rows

pytestmark = pytest.mark.slow


def untouched(shape, dtype, device):
    torch.use_deterministic_algorithms(False)  # it would fill gigabytes
    return torch.empty(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 576), (torch.uint8, 656)])
def test_latent_cache(triton_ops, device, dtype, width):
    cache = untouched((2**31 // width + 40, width), dtype, device)
    slots = torch.arange(len(cache) - 16, len(cache), device=device)
    rows = torch.randn(16, 576, dtype=torch.bfloat16, device=device)
    query = torch.randn(1, 8, 576, dtype=torch.bfloat16, device=device)
    store_rows(triton_ops, cache, slots, rows)
    stored = oracles.latent_rows(cache[-16:])
    assert_close(stored, rows.cpu().double(), 2**-5)
    result = triton_ops.sparse_attention(*query.split(512, dim=2), cache, slots.int()[None], 0.05)
    assert_close(result, oracles.attention(query, stored, torch.arange(16)[None], 0.05), 4e-3)


def test_index_cache_and_slot_table(triton_ops, device):
    cache = untouched((2**31 // 8448 + 3, 8448), torch.uint8, device)
    table = untouched((2049, 1 << 20), torch.int32, device)
    position = torch.arange(64, device=device)
    slots = (len(cache) - 1) * 64 + position
    table[-1, :64] = slots
    keys, cos_sin = torch.zeros(64, 128, device=device), samples.rope_table(64, device)
    keys[:, 100], keys[:, 101] = 1, torch.linspace(0.9, 0, 64)  # dimension 100 grows once normed
    ones = torch.ones(128, device=device)
    triton_ops.store_index_keys(cache, slots, keys, ones, 0 * ones, cos_sin, position)
    queries, request = torch.zeros(1, 32, 128, device=device), position[:1] + 2048
    queries[..., 100] = 1
    inputs = queries, ones[None, :32], cos_sin, position[-1:], cache, table, request
    selection = triton_ops.select_keys(*inputs, 64, 16)
    assert triton_ops.locate(selection, table, request).tolist() == [slots[-16:].tolist()]


def test_last_expert_of_a_large_stack(triton_ops, device, widest_dtype):
    quant = QUANT_TYPES["F32"]
    shape = triton_ops.allocate(quant, 1, 256, 256, "meta").data.shape[1:]
    stack = 2**31 // shape.numel() + 2
    matrix = PackedMatrix(quant, stack, 256, 256, untouched((stack, *shape), torch.int32, device))
    weights = torch.randn(1, 256, 256) / 16
    triton_ops.fill(matrix, stack - 1, 0, weights.view(torch.uint8).to(device))
    x = torch.randn(1, 256, dtype=widest_dtype, device=device)
    ids, shares = (
        torch.tensor([[stack - 1]], dtype=torch.int32, device=device),
        torch.ones_like(x[:, :1]).float(),
    )
    result = triton_ops.experts(x, matrix, matrix, matrix, ids, shares, 1.0)
    expected = oracles.mlp(x.cpu().double(), *[weights[0].double()] * 3)
    assert_close(result, expected, 2 * TOLERANCE[x.dtype])
