"""Repacking and decoding, held against the `gguf` package, and for FP8 against float64."""

import numpy as np
import pytest
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import samples
from glm_server.planning.kernel_memory import packed_size
from tests.kernels.oracles import TOLERANCE, assert_close, decoded, matrix_and_weights

every_type = pytest.mark.parametrize("name", QUANT_TYPES)


@every_type
def test_any_bytes_decode_exactly(triton_ops, device, name):
    quant = QUANT_TYPES[name]
    blocks = torch.randint(256, (2, 19, quant.row_bytes(512)), dtype=torch.uint8)
    matrix = samples.loaded(triton_ops, quant, blocks.to(device))
    with np.errstate(all="ignore"):
        result, expected = triton_ops.dequantize(matrix, torch.float32), decoded(name, blocks)
    finite = expected.isfinite()
    assert finite.float().mean() > 0.5
    assert torch.equal(result.cpu()[finite], expected[finite])


@every_type
def test_matmuls_decode_in_bf16(triton_ops, device, name):
    matrix, weights = matrix_and_weights(triton_ops, name, 1, 24, 256, device)
    x = torch.randn(5, 256, dtype=torch.bfloat16)
    result = triton_ops.linear(x.to(device), [matrix])
    assert_close(result, x.double() @ weights[0].T, TOLERANCE[x.dtype])


def test_an_fp8_scale_is_not_rounded_to_bf16(triton_ops, device):
    """This one lies halfway between two bf16s, where rounding would move all its weights alike."""
    blocks = samples.random_blocks(QUANT_TYPES["FP8"], 1, 64, 256, "cpu")
    blocks.view(-1, 132)[:, :4] = torch.tensor([1 + 2.0**-8]).view(torch.uint8)
    matrix = samples.loaded(triton_ops, QUANT_TYPES["FP8"], blocks.to(device))
    columns = triton_ops.linear(torch.eye(256, dtype=torch.bfloat16, device=device)[:8], [matrix])
    assert torch.equal(columns.cpu(), decoded("FP8", blocks)[0, :, :8].T.bfloat16())


@every_type
def test_the_planner_knows_the_packed_size(triton_ops, name):
    quant = QUANT_TYPES[name]
    for shape in (256, 6144, 256), (1, 19360, 6144), (3, 5, max(32, quant.block_weights)):
        assert triton_ops.allocate(quant, *shape, "meta").nbytes == packed_size(quant, *shape)
    if name != "TQ1_0":
        assert quant.packed_bytes <= 1.05 * quant.row_bytes(256)


@pytest.mark.parametrize(("name", "columns"), [("Q5_0", 32), ("NVFP4", 320), ("F16", 100)])
def test_columns_need_not_fill_a_tile(ops, device, widest_dtype, name, columns):
    matrix, weights = matrix_and_weights(ops, name, 1, 7, columns, device)
    x = torch.randn(3, columns, dtype=widest_dtype)
    assert torch.equal(ops.dequantize(matrix, torch.float32).cpu(), weights.float())
    assert_close(ops.linear(x.to(device), [matrix]), x.double() @ weights[0].T, TOLERANCE[x.dtype])


def test_chunks_land_in_their_own_place_and_the_rest_is_zero(ops, device):
    quant = QUANT_TYPES["Q6_K"]
    blocks = samples.random_blocks(quant, 4, 140, 256, "cpu")
    matrix = ops.allocate(quant, 4, 140, 256, device)
    for first, row, chunk in (
        (1, 0, blocks[1:3]),
        (3, 0, blocks[3:, :64]),
        (3, 64, blocks[3:, 64:133]),
    ):
        staging = chunk.to(device, copy=True)
        ops.fill(matrix, first, row, staging)
        staging.fill_(0xFF)
    expected = decoded("Q6_K", blocks)
    expected[0] = expected[3, 133:] = 0
    assert torch.equal(ops.dequantize(matrix, torch.float32).cpu(), expected)


@pytest.mark.parametrize(
    ("first", "row", "shape"), [(2, 0, (1, 8, 34)), (0, 64, (1, 8, 34)), (0, 0, (1, 8, 68))]
)
def test_a_chunk_that_does_not_fit_is_refused(ops, device, first, row, shape):
    matrix = ops.allocate(QUANT_TYPES["Q8_0"], 2, 70, 32, device)
    with pytest.raises(ValueError, match="is not part of Q8_0"):
        ops.fill(matrix, first, row, torch.zeros(shape, dtype=torch.uint8, device=device))


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_XS", "IQ2_XS", "BF16"])
def test_embedding_picks_rows(ops, device, name):
    matrix, weights = matrix_and_weights(ops, name, 1, 45, 512, device)
    ids = torch.tensor([44, 0, 9, 9, 23, 16])
    result = ops.embed(ids.to(device), matrix, torch.bfloat16)
    assert torch.equal(result.cpu(), weights[0, ids].bfloat16())
    assert ops.embed(ids[:0].to(device), matrix, torch.bfloat16).shape == (0, 512)
