"""Tries other tiles for each matmul on this card, and keeps those that are right and faster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from triton.runtime.errors import OutOfResources

from glm_server.bench.kernels.run import MOST_ERROR, bench_device
from glm_server.bench.kernels.workloads import Bench, Workload
from glm_server.bench.timing import microseconds
from glm_server.checkpoint import full_size
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels.triton.matmul import tuned_tiles
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.matmul.tile_table import fitted
from glm_server.kernels.triton.matmul.tuned_tiles import Choices, Matmul
from glm_server.kernels.triton.quant.formats import format_of
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead

_DENSE_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128
_EXPERT_TOKENS = (*_DENSE_TOKENS, 256, 512, 1024, 2048, 4096, 8192)
_WORTH_KEEPING = 0.97  # of the table's time; anything closer is noise


def tune_tiles(types: Sequence[str], ranks: Sequence[int]) -> None:
    device = bench_device()
    target = target_of(device)
    workloads = functools.partial(_workloads, Bench(device), types, ranks)
    with recording(target) as launches:
        for workload in workloads():
            for matmul, tile in _asked_by(workload):
                for candidate in candidates(matmul, tile):
                    with tuned_tiles.trying({matmul.key: candidate}):
                        workload.calls[0]()
    compile_ahead(launches, target.capability)
    chosen: Choices = {}
    for workload in workloads():
        chosen |= fastest(workload, lambda each: microseconds(each.calls, device))
        tuned_tiles.keep(target, chosen)  # now, so that an interruption loses nothing
    print(f"{len(chosen)} faster tiles are in {tuned_tiles.location()}")


def _workloads(bench: Bench, types: Sequence[str], ranks: Sequence[int]) -> Iterator[Workload]:
    layers = {shape: name for tp in ranks for name, shape in full_size.dense_layers(tp).items()}
    for kind in types:
        for (rows, columns), layer in layers.items():
            yield from bench.dense(layer, kind, rows, columns, _DENSE_TOKENS)
        for tp in ranks:
            if (width := full_size.EXPERT_WIDTH // tp) % QUANT_TYPES[kind].block_weights == 0:
                sizes = full_size.EXPERTS, width, full_size.HIDDEN
                yield from bench.experts((kind, kind), *sizes, _EXPERT_TOKENS)


def _asked_by(workload: Workload) -> tuned_tiles.Asked:
    with tuned_tiles.trying({}) as asked:
        workload.calls[0]()
    return asked


def fastest(workload: Workload, time: Callable[[Workload], float]) -> Choices:
    """One matmul of the workload at a time, with the others held at their best so far."""
    chosen: Choices = {}
    with tuned_tiles.trying({}):
        best = time(workload)
    for matmul, tile in _asked_by(workload):
        before = best
        for candidate in candidates(matmul, tile):
            with tuned_tiles.trying(chosen | {matmul.key: candidate}):
                try:
                    took = time(workload)
                except (OutOfResources, RuntimeError) as error:
                    print(f"{matmul.key}: {candidate} cannot be launched: {error}")
                    continue
                if took < min(best, _WORTH_KEEPING * before) and workload.error() <= MOST_ERROR:
                    best, chosen[matmul.key] = took, candidate
        if matmul.key in chosen:
            print(f"{matmul.key}: {tile} -> {chosen[matmul.key]}, {before:.1f} -> {best:.1f} us")
    return chosen


def candidates(matmul: Matmul, tile: Tile | None) -> list[Tile | None]:
    """For grouped experts, down keeps the tokens of gate and up, as they use the same batches."""
    if matmul.kind == "route_down":
        tiles = [Tile(8, 8, repeats=r, unroll=u) for r in (1, 2) for u in (2, 4)]
    else:
        tokens = tile.tokens if tile and matmul.kind != "dense" else min(32, max(8, matmul.size))
        tiles = [Tile(tokens, 4, repeats=r, stages=s) for r in (1, 2) for s in (3, 4)]
        if matmul.kind == "group_down":
            tiles = [replace(each, blocks=count) for each in tiles for count in (4, 8)]
            tiles.append(Tile(tokens, 4, repeats=2, unroll=2))
        elif matmul.kind == "dense" or tokens == 8:
            tiles += [Tile(tokens, w, True, unroll=u) for w in (4, 8) for u in (1, 2, 3)]
            tiles += [Tile(tokens, w, True, repeats=2) for w in (4, 8)]
    if matmul.kind == "dense" and 8 < matmul.size <= 64:
        tiles += [
            Tile(matmul.size, 4, repeats=r, stages=4, split_k=n) for r in (1, 2) for n in (4, 8)
        ]
    if matmul.kind == "group_up" and matmul.size >= 64 * matmul.parts[0].stack:
        tiles += [Tile(64, warps, stages=3) for warps in (4, 8)]
    if tile and tile.stages == 1 and not matmul.kind.startswith("group"):
        tiles += [replace(tile, ahead=size) for size in (16, 64)]
    if tile and matmul.kind != "dense" and (packing := format_of(matmul.parts[0].quant)).grid_words:
        tiles.append(replace(tile, shared_grid=True))
        tiles += [replace(tile, wide_grid=True)] * (packing.gain != 1)
    others: list[Tile | None] = [fitted(each, matmul.kind, matmul.parts) for each in tiles]
    if matmul.kind == "dense" and matmul.size >= 32:
        others.append(None)
    return [each for each in dict.fromkeys(others) if each != tile]
