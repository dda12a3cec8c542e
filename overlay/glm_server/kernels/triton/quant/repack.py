"""From the file's bytes to the packed layout, on the device."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.quant.formats import bit_sources, codebook, format_of, stored_as
from glm_server.kernels.triton.runtime.launch import launch
from glm_server.planning.kernel_memory import PACKED_COLUMNS, PACKED_ROWS

_TILES, _WORDS = 8, 32  # for each program


def allocate(
    quant: QuantType, stack: int, rows: int, columns: int, device: torch.device | str
) -> PackedMatrix:
    tiles = triton.cdiv(rows, PACKED_ROWS), triton.cdiv(columns, PACKED_COLUMNS)
    data = torch.zeros(stack, *tiles, format_of(quant).tile_words, dtype=torch.int32, device=device)
    for wide in False, True:  # now, since a graph capture cannot copy from the host
        codebook(quant, data.device, wide)
    return PackedMatrix(quant, stack, rows, columns, data)


def fill(matrix: PackedMatrix, first_matrix: int, first_row: int, blocks: Tensor) -> None:
    matrix.check_fill(first_matrix, first_row, blocks)
    if first_row % PACKED_ROWS:
        raise ValueError(f"row {first_row} is not a multiple of {PACKED_ROWS}")
    quant = stored_as(matrix.quant)
    if quant is not matrix.quant:
        blocks = _two_bit_ternary(blocks)
    matrices, rows, row_bytes = blocks.shape
    _, _, across, tile_words = matrix.data.shape
    tiles = triton.cdiv(rows, PACKED_ROWS) * across
    launch(
        repack_kernel,
        (matrices * triton.cdiv(tiles, _TILES), triton.cdiv(tile_words, _WORDS)),
        blocks.contiguous(),
        matrix.data[first_matrix:, first_row // PACKED_ROWS :],
        bit_sources(quant, blocks.device),
        matrix.data.stride(0),
        rows,
        row_bytes,
        quant.row_bytes(PACKED_COLUMNS),
        tile_words,
        TILES=_TILES,
        WORDS=_WORDS,
    )


def _two_bit_ternary(blocks: Tensor) -> Tensor:
    """TQ1_0 to TQ2_0. A byte is a base-3 fraction: multiplying by 3 shifts the next digit up."""
    *runs, d = blocks.unflatten(-1, (-1, 54)).split([32, 16, 4, 2], dim=-1)
    shifted = torch.cat(
        [
            run * 3**place
            for run, places in zip(runs, (5, 5, 4), strict=True)
            for place in range(places)
        ],
        dim=-1,
    )
    digits = ((shifted > 85).byte() + (shifted > 170)).unflatten(-1, (2, 4, 32))
    a, b, c, e = digits.unbind(-2)
    return torch.cat([(a | b << 2 | c << 4 | e << 6).flatten(-2), d], dim=-1).flatten(-2)


@triton.jit(do_not_specialize=["matrix_words", "rows", "row_bytes", "block_bytes", "tile_words"])
def repack_kernel(
    blocks: tl.tensor,
    packed: tl.tensor,
    bit_sources: tl.tensor,
    matrix_words: tl.int64,
    rows: tl.tensor,
    row_bytes: tl.tensor,
    block_bytes: tl.tensor,
    tile_words: tl.tensor,
    TILES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    across = tl.cdiv(row_bytes, block_bytes)
    tiles = tl.cdiv(rows, 16) * across
    programs = tl.cdiv(tiles, TILES)
    matrix = (tl.program_id(0) // programs).to(tl.int64)
    tile = tl.program_id(0) % programs * TILES + tl.arange(0, TILES)[:, None]
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :]
    wanted = (tile < tiles) & (word < tile_words)
    first_row, first_byte = tile // across * 16, tile % across * block_bytes
    corner = blocks + (matrix * rows + first_row) * row_bytes + first_byte
    words = tl.full([TILES, WORDS], 0, tl.int32)
    for bit in range(32):
        source = tl.load(bit_sources + word * 32 + bit, word < tile_words, -1)
        row, byte = source >> 16, (source & 0xFFFF) >> 3
        inside = (source >= 0) & (first_row + row < rows) & (first_byte + byte < row_bytes)
        value = tl.load(corner + (row * row_bytes + byte), wanted & inside, 0).to(tl.int32)
        words |= ((value >> (source & 7)) & 1) << bit
    tl.store(packed + matrix * matrix_words + tile.to(tl.int64) * tile_words + word, words, wanted)
