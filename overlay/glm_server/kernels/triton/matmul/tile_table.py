"""Which tile each matmul gets. Nothing is tuned while serving.

A choice depends on the number of tokens only through the next power of two, so a server that has
seen those compiles nothing more. Every tile fits SM120's shared memory, the smallest there is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import triton
from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.matmul import tuned_tiles
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.matmul.tuned_tiles import Matmul
from glm_server.kernels.triton.quant.formats import STEP, format_of
from glm_server.kernels.triton.runtime.launch import target_of
from glm_server.planning.kernel_memory import PACKED_COLUMNS

_MOST_STAGED_BYTES = 80 << 10  # leaves shared memory for transposing the result
# Past 48 KiB a kernel must opt in, and Triton does not count our codebook when it decides to.
_MOST_BYTES_WITH_CODEBOOKS = 40 << 10
_ANY = 1 << 62

_DEEP = Tile(8, 8, split=True, unroll=3, registers=128)
_WIDE = Tile(16, 8, split=True, repeats=2, registers=128)
_STAGED = Tile(32, 4, repeats=2, stages=3)
# For each kind of matmul: the most tokens that a tile serves, and the tile. For experts the count
# is of routes, which for grouped ones is scaled to 256 experts.
_TILES = {
    "few rows": {16: _DEEP, 64: _WIDE},
    "many rows": {8: Tile(8, 4, split=True, unroll=4, registers=128), 32: _WIDE, 64: _STAGED},
    "vocabulary": {8: Tile(8, 4, split=True, repeats=2, registers=128), 32: _WIDE, 64: _STAGED},
    "few columns": {8: Tile(8, 4, unroll=2), 16: Tile(16, 4, unroll=2), 64: Tile(32, 4, unroll=2)},
    "route_up": {_ANY: Tile(8, 8, split=True, unroll=2, registers=128)},
    "route_down": {_ANY: Tile(8, 8, unroll=4, registers=128)},
    "group_up": {1024: Tile(8, 4, stages=3), 2048: replace(_STAGED, tokens=16), _ANY: _STAGED},
    "group_down": {
        1024: Tile(8, 4, repeats=2, unroll=2, blocks=2, registers=128),
        2048: replace(_STAGED, tokens=16, blocks=8, registers=168),
        _ANY: replace(_STAGED, blocks=8, registers=168),
    },
}


def for_dense(kind: str, tokens: int, parts: Sequence[PackedMatrix]) -> Tile | None:
    """`kind` is "dense" or "gated". None stands for decoding the matrix and calling cuBLAS."""
    target, size = target_of(parts[0].data.device), triton.next_power_of_2(max(tokens, 1))
    tile = _lookup(_shape_of(kind, parts), size)
    usual = tile and fitted(tile, kind, parts)
    return tuned_tiles.tuned_or(usual, target, Matmul(kind, size, parts))


def for_heads(tokens: int, stack: PackedMatrix) -> Tile | None:
    """None stands for decoding the matrices and calling cuBLAS."""
    tile = _lookup("few columns", triton.next_power_of_2(max(tokens, 1)))
    return tile and fitted(tile, "dense", (stack,))


def for_merging(splits: int, stack: PackedMatrix) -> Tile:
    """For `merged_per_head`, where one program takes all of attention's splits as its tokens."""
    tokens = max(16, triton.next_power_of_2(splits))
    return fitted(Tile(tokens, 4, split=True), "dense", (stack,))


def runs_per_route(x: Tensor, choices: int) -> bool:
    """A few tokens seldom share an expert, so sorting their routes costs more than it saves."""
    return len(x) <= 8 and choices <= 32


def for_experts(
    kind: str, routes: int, parts: Sequence[PackedMatrix], shared: Sequence[PackedMatrix] = ()
) -> Tile:
    """`kind` is "route_up" or "route_down" for single routes, else "group_up" or "group_down"."""
    target, size = target_of(parts[0].data.device), triton.next_power_of_2(routes)
    load = size if kind.startswith("route") else size * 256 // parts[0].stack
    tile = _lookup(kind, load)
    assert tile
    usual = fitted(tile, kind, parts)
    tile = tuned_tiles.tuned_or(usual, target, Matmul(kind, size, parts)) or usual
    return fitted(tile, kind, (*parts, *shared)) if shared else tile


def _lookup(kind: str, size: int) -> Tile | None:
    return next((tile for most, tile in _TILES[kind].items() if size <= most), None)


def _shape_of(kind: str, parts: Sequence[PackedMatrix]) -> str:
    rows = parts[0].rows if kind == "gated" else sum(part.rows for part in parts)
    if parts[0].columns <= 4 * STEP:
        return "few columns"
    return "few rows" if rows <= 4096 else "many rows" if rows <= 16384 else "vocabulary"


def fitted(tile: Tile, kind: str, parts: Sequence[PackedMatrix]) -> Tile:
    """`tile`, made smaller where a wide type would overflow registers or shared memory."""
    formats = [format_of(part.quant) for part in parts]
    if kind == "dense":  # its parts run one after the other
        formats = [max(formats, key=lambda each: each.tile_words)]
    if kind != "dense" or parts[0].columns % (PACKED_COLUMNS * tile.split_k):
        tile = replace(tile, split_k=1)
    if any(part.quant.is_float for part in parts):
        tile = replace(tile, repeats=1, unroll=1, registers=255)
    if kind == "group_up" and any(part.quant.name == "F32" for part in parts):
        tile = replace(tile, tokens=min(16, tile.tokens))
    if any(part.quant.name.startswith(("IQ1", "IQ2", "IQ3")) for part in parts):
        # Codebook look-ups hold many registers, and need the L1 that stages would take.
        if tile.split:
            tile = replace(tile, unroll=1, registers=255 if tile.tokens > 8 else tile.registers)
        elif kind == "group_up" and tile.tokens == 8:
            tile = Tile(8, 4, split=True, registers=128)
    if kind.startswith("group") and any(part.quant.name in ("IQ2_XS", "IQ2_S") for part in parts):
        tile = replace(tile, registers=max(168, tile.registers))
    if kind == "route_up" and any(part.quant.name in ("IQ4_NL", "NVFP4") for part in parts):
        tile = replace(tile, unroll=1)
    if kind == "gated":
        tile = replace(tile, repeats=1, unroll=min(2, tile.unroll))
    room = _MOST_STAGED_BYTES
    if tile.shared_grid:
        room = _MOST_BYTES_WITH_CODEBOOKS - sum(4 * each.grid_words for each in formats)
    while tile.staged_bytes(formats) > room:
        if tile.repeats > 1 and tile.stages <= 3:
            tile = replace(tile, repeats=tile.repeats // 2)
        else:
            tile = replace(tile, stages=tile.stages - 1)
    return tile
