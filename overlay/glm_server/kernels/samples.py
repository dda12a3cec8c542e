"""Random but valid inputs, for the self-check, the benchmark and the tests."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops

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
