"""Reads a tensor's rows as blocks, whichever format holds them."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from glm_server.base.errors import Refusal
from glm_server.checkpoint.quant_types import FP8_BLOCK
from glm_server.checkpoint.stamps import changed, stamp_of
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, StoredMatrix, StoredTensor, TensorInfo

Bytes = NDArray[np.uint8]


def read_rows(tensor: TensorInfo, first_row: int, first_column: int, into: Bytes) -> None:
    """Fills [rows, bytes]. Rows count through the whole stack, but must lie in one matrix."""
    quant = tensor.type
    blocks, first = tensor.shape[-1] // quant.block_weights, first_column // quant.block_weights
    own = slice(first, first + into.shape[1] // quant.block_bytes)
    if not tensor.matrices:
        return _read_blocks(tensor, first_row, blocks, own, into)
    height = math.prod(tensor.shape[:-1]) // len(tensor.matrices)
    index, first_row = divmod(first_row, height)
    matrix = tensor.matrices[index]
    if matrix.scales is None:
        return _read_blocks(matrix.codes, first_row, blocks, own, into)

    # A block is its scales, and then its codes.
    target, code_bytes = (
        into.reshape(len(into), -1, quant.block_bytes),
        matrix.codes.shape[1] // blocks,
    )
    codes = np.empty((*target.shape[:2], code_bytes), np.uint8)
    _read_blocks(matrix.codes, first_row, blocks, own, codes.reshape(len(into), -1))
    target[..., -code_bytes:] = _in_ggml_order(codes) if quant.name == "NVFP4" else codes
    if quant.name == "FP8":
        scales = _fp8_scales(matrix.scales, height, blocks, range(first_row, first_row + len(into)))
        target[..., :-code_bytes] = scales[:, own, None].copy().view(np.uint8)
    else:
        scale_bytes = np.empty_like(target[..., :-code_bytes], order="C")
        _read_blocks(matrix.scales, first_row, blocks, own, scale_bytes.reshape(len(into), -1))
        target[..., :-code_bytes] = scale_bytes


def read_scales(scale: TensorInfo) -> NDArray[np.float32]:
    """The values of a `.scale` tensor, by which NVFP4's whole matrices are multiplied."""
    if scale.matrices:
        return np.array(list(map(_global_scale, scale.matrices)), np.float32)
    _read(scale, 0, values := np.empty(scale.shape, np.float32))
    return values


def _global_scale(matrix: StoredMatrix) -> float:
    assert matrix.global_scale
    value = _floats(matrix.global_scale).item()
    if not 0 <= value < math.inf or (matrix.global_scale_divides and not value):
        cause = f"the global scale at byte {matrix.global_scale.offset:,} is {value}"
        raise Refusal(matrix.global_scale.file, cause, DOWNLOAD_AGAIN)
    return 1 / value if matrix.global_scale_divides else value


def _in_ggml_order(codes: Bytes) -> Bytes:
    """Of 16 columns, byte j holds 2j and 2j + 1 in safetensors, and j and j + 8 in a GGUF."""
    low, high = codes.view(np.uint32).reshape(-1, 2).T
    even = (low & 0x0F0F0F0F) | (high & 0x0F0F0F0F) << 4
    odd = (low >> 4 & 0x0F0F0F0F) | (high & 0xF0F0F0F0)
    pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs.view(np.uint8).reshape(codes.shape)


def _fp8_scales(stored: StoredTensor, height: int, blocks: int, rows: range) -> NDArray[np.float32]:
    """[rows, blocks], from one scale for 128 rows, for each row, or for the whole matrix."""
    grid = _floats(stored).reshape(stored.shape[0] if stored.shape else 1, -1)
    if len(grid) > 1:
        grid = grid[np.array(rows) // (1 if len(grid) == height else FP8_BLOCK)]
    return np.broadcast_to(grid, (len(rows), blocks))


def _floats(stored: StoredTensor) -> NDArray[np.float32]:
    _read(stored, 0, data := np.empty(stored.bytes, np.uint8))
    if stored.type == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view({"F32": np.float32, "F16": np.float16}[stored.type]).astype(np.float32)


def _read_blocks(
    source: TensorInfo | StoredTensor, first_row: int, blocks: int, own: slice, into: Bytes
) -> None:
    """Each row of `source` has `blocks` equal parts, of which `own` are wanted."""
    size = into.shape[1] // (own.stop - own.start)
    if size * blocks == into.shape[1]:
        return _read(source, first_row * size * blocks, into)
    # A rank's part of a row is far smaller than a disk page, so whole rows cost no more to read.
    _read(
        source, first_row * size * blocks, whole := np.empty((len(into), size * blocks), np.uint8)
    )
    into[...] = whole[:, own.start * size : own.stop * size]


def _read(source: TensorInfo | StoredTensor, start: int, into: np.ndarray) -> None:
    offset, rest = source.offset + start, into.reshape(-1).view(np.uint8).data
    try:
        with Path(source.file).open("rb", buffering=0) as file:
            while rest:
                if not (count := os.preadv(file.fileno(), [rest], offset)):
                    raise Refusal(source.file, "it shrank while loading", DOWNLOAD_AGAIN)
                offset, rest = offset + count, rest[count:]
            if source.stamp and stamp_of(file.fileno()) != source.stamp:
                raise changed(source.file)
    except OSError as error:
        raise Refusal(source.file, f"cannot be read: {error.strerror}", "check the disk") from None
