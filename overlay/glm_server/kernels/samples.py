"""Random but valid inputs, for the self-check, the benchmark and the tests."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.checkpoint.dimensions import INDEX_DIM, LATENT, ROPE
from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.kernels.reference.attention import as_cache_rows
from glm_server.kernels.reference.fp8 import to_fp8
from glm_server.planning.geometry import FP8_ROW_BYTES, PAGE

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The byte at which each fp16 scale of a block starts, and a size that gives weights near 0.02.
_SCALES = {
    "Q4_0": {0: 4e-3},
    "Q4_1": {0: 4e-3, 2: -3e-2},
    "Q5_0": {0: 2e-3},
    "Q5_1": {0: 2e-3, 2: -3e-2},
    "Q8_0": {0: 3e-4},
    "Q2_K": {80: 1e-3, 82: 1.5e-3},
    "Q3_K": {108: 4e-4},
    "Q4_K": {0: 8e-5, 2: 6e-4},
    "Q5_K": {0: 4e-5, 2: 6e-4},
    "Q6_K": {208: 1.5e-5},
    "IQ1_S": {0: 3e-3},
    "IQ2_XXS": {0: 4e-4},
    "IQ2_XS": {0: 4e-4},
    "IQ2_S": {0: 4e-4},
    "IQ3_XXS": {0: 1.5e-4},
    "IQ3_S": {0: 1.5e-4},
    "IQ4_NL": {0: 3e-4},
    "IQ4_XS": {0: 1.5e-5},
    "TQ1_0": {52: 2e-2},
    "TQ2_0": {64: 2e-2},
}


def random_blocks(
    quant: QuantType, stack: int, rows: int, columns: int, device: torch.device | str
) -> Tensor:
    """The file's bytes, uint8 [stack, rows, row bytes]: any codes, and scales of a sane size."""
    if quant.is_float:
        weights = torch.randn(stack, rows, columns, dtype=FLOATS[quant.name], device=device)
        return weights.mul_(0.02).view(torch.uint8)
    shape = stack, rows, columns // quant.block_weights
    blocks = torch.randint(256, (*shape, quant.block_bytes), dtype=torch.uint8, device=device)
    if quant.name == "IQ1_M":  # the top nibble of its scattered fp16
        blocks[..., 55] = blocks[..., 55] & 0x0F | 0x10
    elif quant.name == "MXFP4":
        blocks[..., 0] = 118 + blocks[..., 0] % 4
    elif quant.name in ("FP8", "MXFP8"):
        codes = torch.randn(*shape, quant.block_weights, device=device) * 64
        blocks[..., -quant.block_weights :] = codes.to(torch.float8_e4m3fn).view(torch.uint8)
        if quant.name == "FP8":
            blocks[..., :4] = ((torch.rand(*shape, 1, device=device) + 0.5) * 3e-4).view(
                torch.uint8
            )
        else:
            blocks[..., 0] = 114 + blocks[..., 0] % 3
    elif quant.name == "NVFP4":
        blocks[..., :4] %= 12
    else:
        for start, size in _SCALES[quant.name].items():
            scales = (torch.rand(*shape, 1, device=device) + 0.5) * size
            blocks[..., start : start + 2] = scales.half().view(torch.uint8)
    return blocks.flatten(2)


def loaded(ops: Ops, quant: QuantType, blocks: Tensor) -> PackedMatrix:
    stack, rows, row_bytes = blocks.shape
    columns = row_bytes // quant.block_bytes * quant.block_weights
    matrix = ops.allocate(quant, stack, rows, columns, blocks.device)
    ops.fill(matrix, 0, 0, blocks)
    return matrix


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of `expected`; NaN, which passes no bound, if any is."""
    expected = expected.double()
    return float((result.double() - expected).norm() / expected.norm().clamp(min=1e-300))


def random_routes(
    tokens: int, experts: int, choices: int, device: torch.device | str
) -> tuple[Tensor, Tensor]:
    """Distinct experts for each token, all equally likely, and weights that sum to 1."""
    weights, ids = torch.rand(tokens, experts, device=device).topk(choices)
    return ids.int(), weights / weights.sum(1, keepdim=True)


def rope_table(positions: int, device: torch.device | str) -> Tensor:
    speeds = 1e6 ** -(torch.arange(32, device=device) / 32)
    angles = torch.arange(positions, device=device)[:, None] * speeds
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def scattered_pages(requests: int, length: int, device: torch.device | str) -> Tensor:
    """A slot table that gives each request its own pages, in no order. Page 0 stays unused."""
    pages = torch.randperm(requests * (length // PAGE), device=device) + 1
    return (pages[:, None] * PAGE + torch.arange(PAGE, device=device)).view(requests, -1).int()


def empty_latent_cache(slots: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """`dtype` is uint8 for fp8."""
    width = FP8_ROW_BYTES if dtype == torch.uint8 else LATENT + ROPE
    return torch.zeros(slots, width, dtype=dtype, device=device)


def random_latent_cache(slots: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    rows = torch.randn(slots, LATENT + ROPE, device=device)
    return as_cache_rows(rows[:, :LATENT], rows[:, LATENT:], dtype)


def random_index_cache(pages: int, device: torch.device | str) -> Tensor:
    codes, scales = to_fp8(torch.randn(pages, PAGE, INDEX_DIM, device=device))
    return torch.cat([codes.flatten(1), scales.flatten(1).view(torch.uint8)], dim=1)


def share_missing(chosen: Tensor, expected: Tensor) -> float:
    """Of the expected top-k, the share that was not chosen."""
    if not torch.equal(chosen < 0, expected < 0):
        return 1.0
    rows = torch.arange(len(chosen), device=chosen.device)[:, None] << 32
    return float((~torch.isin(expected + rows, chosen + rows)).float().mean())
