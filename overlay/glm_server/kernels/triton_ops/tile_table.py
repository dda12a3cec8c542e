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
from glm_server.kernels.triton_ops import tuned_tiles
from glm_server.kernels.triton_ops.formats import STEP, format_of
from glm_server.kernels.triton_ops.launch import target_of
from glm_server.kernels.triton_ops.tile import Tile
from glm_server.kernels.triton_ops.tuned_tiles import Work

_MOST_STAGED_BYTES = 80 << 10  # leaves room to turn a result around


def for_dense(kind: str, tokens: int, parts: Sequence[PackedMatrix]) -> Tile | None:
    """`kind` is "dense" or "gated". None stands for decoding the matrix and calling cuBLAS."""
    target, size = target_of(parts[0].data.device), triton.next_power_of_2(max(tokens, 1))
    if target.interpreted:
        tile = (
            Tile(8, 2, True, 16) if size <= 8 else Tile(128, 16, stages=2) if size <= 256 else None
        )
    else:
        tile = _dense(kind, size, parts)
    return tuned_tiles.instead_of(
        tile and fitted(tile, kind, parts), target, Work(kind, size, parts)
    )


def takes_routes_singly(x: Tensor, choices: int) -> bool:
    """A few tokens seldom share an expert, so sorting their routes costs more than it saves."""
    return len(x) <= (2 if target_of(x.device).interpreted else 8) and choices <= 16


def for_experts(kind: str, routes: int, parts: Sequence[PackedMatrix]) -> Tile:
    """`kind` is "route_up" or "route_down" for single routes, else "group_up" or "group_down"."""
    target, size = target_of(parts[0].data.device), triton.next_power_of_2(routes)
    if target.interpreted:
        singly = Tile(8, 2, kind == "route_up", 16)
        return singly if kind.startswith("route") else Tile(128, 8, repeats=2, stages=2)
    tile = fitted(_experts(kind, size, size // parts[0].stack), kind, parts)
    return tuned_tiles.instead_of(tile, target, Work(kind, size, parts)) or tile


def _dense(kind: str, tokens: int, parts: Sequence[PackedMatrix]) -> Tile | None:
    rows, steps = sum(part.rows for part in parts), triton.cdiv(parts[0].columns, STEP)
    if tokens > 64:
        return None
    if steps <= 4:
        return Tile(min(32, max(8, tokens)), 4, unroll=2)
    if tokens <= 8:
        return (
            Tile(8, 4, split=True, repeats=2) if rows > 16384 else Tile(8, 8, split=True, unroll=2)
        )
    return Tile(min(32, tokens), 4, stages=4) if rows > 4096 else Tile(16, 8, split=True)


def _experts(kind: str, routes: int, routes_per_expert: int) -> Tile:
    if kind == "route_up":
        return Tile(8, 8, split=True)
    if kind == "route_down":
        return Tile(8, 8, unroll=2)
    tokens = 8 if routes_per_expert <= 4 else 16 if routes_per_expert <= 8 else 32
    if kind == "group_up":
        return Tile(8, 4, stages=4) if tokens == 8 else Tile(tokens, 4, repeats=2, stages=3)
    return (
        Tile(8, 4, repeats=2, unroll=2)
        if tokens == 8
        else Tile(tokens, 4, repeats=2, stages=3, blocks=8)
    )


def fitted(tile: Tile, kind: str, parts: Sequence[PackedMatrix]) -> Tile:
    """`tile`, made smaller where a wide type would overflow registers or shared memory."""
    formats = [format_of(part.quant) for part in parts]
    if kind == "dense":  # its parts run one after the other
        formats = [max(formats, key=lambda each: each.tile_words)]
    if any(part.quant.is_float for part in parts):
        tile = replace(tile, repeats=1, unroll=1)
    while tile.staged_bytes(formats) > _MOST_STAGED_BYTES:
        fewer_rows = tile.repeats > 1 and tile.stages <= 3
        tile = (
            replace(tile, repeats=tile.repeats // 2)
            if fewer_rows
            else replace(tile, stages=tile.stages - 1)
        )
    return tile
