"""Matrices kept as the file has them, decoded by the `gguf` package and multiplied in fp32."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from glm_server.base.heartbeat import beat
from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import FeedForward, PackedMatrix

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _RecentWeights:
    """Decoded matrices, up to a number of bytes: enough for all of a tiny model."""

    def __init__(self, limit: int) -> None:
        self.free = limit
        self.entries: OrderedDict[tuple[PackedMatrix, int], Tensor] = OrderedDict()

    def get(self, matrix: PackedMatrix, index: int) -> Tensor:
        if matrix.is_overwritten:
            return _decode(matrix.quant, matrix.data[index])
        if (matrix, index) in self.entries:
            self.entries.move_to_end((matrix, index))
            return self.entries[matrix, index]
        weights = self.entries[matrix, index] = _decode(matrix.quant, matrix.data[index])
        self.free -= weights.nbytes
        while self.free < 0:
            self.free += self.entries.popitem(last=False)[1].nbytes
        return weights

    def forget(self, matrix: PackedMatrix) -> None:
        for key in [key for key in self.entries if key[0] is matrix]:
            self.free += self.entries.pop(key).nbytes


_recent = _RecentWeights(limit=512 << 20)


def allocate(
    quant: QuantType, stack: int, rows: int, columns: int, device: torch.device | str
) -> PackedMatrix:
    data = torch.zeros(stack, rows, quant.row_bytes(columns), dtype=torch.uint8, device=device)
    return PackedMatrix(quant, stack, rows, columns, data)


def fill(matrix: PackedMatrix, first_matrix: int, first_row: int, blocks: Tensor) -> None:
    matrix.check_fill(first_matrix, first_row, blocks)
    matrices, rows, _ = blocks.shape
    matrix.data[first_matrix : first_matrix + matrices, first_row : first_row + rows] = blocks
    _recent.forget(matrix)


def dequantize(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    return _scaled(_decode(matrix.quant, matrix.data), matrix, slice(None)).to(dtype, copy=True)


def prefetch(weights: Tensor) -> None:
    """torch has no such hint."""


def embed(ids: Tensor, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    known = (ids >= 0) & (ids < matrix.rows)
    rows = _scaled(_decode(matrix.quant, matrix.data[0, ids * known]), matrix, 0)
    return rows.where(known[:, None], 0).to(dtype)


def linear(x: Tensor, parts: Sequence[PackedMatrix]) -> Tensor:
    return torch.cat([_product(x, part, 0) for part in parts], dim=1).to(x.dtype)


def per_head(x: Tensor, stack: PackedMatrix) -> Tensor:
    heads = [_product(x[:, head], stack, head) for head in range(stack.stack)]
    return torch.stack(heads, dim=1).to(x.dtype)


def gated_mlp(x: Tensor, gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix) -> Tensor:
    return _expert(x, gate, up, down, 0).to(x.dtype)


def experts(
    x: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    expert_ids: Tensor,
    expert_weights: Tensor,
    scale: float,
    shared: FeedForward | None = None,
) -> Tensor:
    total = x.new_zeros(len(x), down.rows, dtype=torch.float32)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        tokens, choices = torch.where(expert_ids == expert)
        output = _expert(x[tokens], gate, up, down, expert)
        total.index_add_(0, tokens, output * expert_weights[tokens, choices, None])
    return (total * scale + (_expert(x, *shared, 0) if shared else 0)).to(x.dtype)


def _expert(
    x: Tensor, gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix, index: int
) -> Tensor:
    return _product(silu(_product(x, gate, index)) * _product(x, up, index), down, index)


def _product(x: Tensor, matrix: PackedMatrix, index: int) -> Tensor:
    beat()
    return _scaled(x.float() @ _recent.get(matrix, index).T, matrix, index)


def _scaled(values: Tensor, matrix: PackedMatrix, index: int | slice) -> Tensor:
    return values if matrix.scales is None else values * matrix.scales[index, None, None]


def _decode(quant: QuantType, blocks: Tensor) -> Tensor:
    """[..., row bytes] to fp32 [..., columns]."""
    if quant.is_float:
        return blocks.view(_FLOATS[quant.name]).float()
    columns = blocks.shape[-1] // quant.block_bytes * quant.block_weights
    if blocks.is_meta or not blocks.numel():
        return blocks.new_empty(*blocks.shape[:-1], columns, dtype=torch.float32)
    if quant.id is None:
        return _decode_fp8(quant, blocks.unflatten(-1, (-1, quant.block_bytes)))
    import gguf  # takes seconds

    weights = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType(quant.id))
    return torch.from_numpy(weights).to(blocks.device)


def _decode_fp8(quant: QuantType, blocks: Tensor) -> Tensor:
    scales, codes = (it.contiguous() for it in blocks.tensor_split([-quant.block_weights], dim=-1))
    scales = scales.view(torch.float32 if quant.name == "FP8" else torch.float8_e8m0fnu)
    return (codes.view(torch.float8_e4m3fn).float() * scales.float()).flatten(-2)
