"""The launches that serving makes, recorded on meta tensors at GLM-5's sizes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch

from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, ROPE
from glm_server.checkpoint.full_size import (
    CHOICES,
    EXPERT_WIDTH,
    EXPERTS,
    HEADS,
    HIDDEN,
    TOPK,
    dense_layers,
)
from glm_server.checkpoint.quant_types import QUANT_TYPES, QuantType
from glm_server.diagnostics.kernel_report.architectures import Architecture
from glm_server.diagnostics.kernel_report.machine_code import KernelReport, report
from glm_server.kernels import triton as ops
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.slot_table import SlotTable
from glm_server.kernels.triton.runtime.launch import KernelLaunch, Target, recording
from glm_server.kernels.triton.runtime.precompile import in_parallel, variants_of
from glm_server.planning.geometry import FP8_ROW_BYTES, INDEX_PAGE_BYTES

_TP = 8
_EVERY_SIZE = [1 << power for power in range(14)]
_new = partial(torch.empty, device="meta", dtype=torch.bfloat16)
_floats, _ints, _longs = (
    partial(_new, dtype=kind) for kind in (torch.float32, torch.int32, torch.int64)
)


def compile_all(arch: Architecture, with_every_tile: Collection[str] = ()) -> list[KernelReport]:
    launches = record(Target(arch.card, arch.capability, arch.multiprocessors), with_every_tile)
    return in_parallel(report, variants_of(launches, arch.capability))


def record(target: Target, with_every_tile: Collection[str] = ()) -> list[KernelLaunch]:
    """Every decoder and every tile; all of their combinations only for the types named."""
    with recording(target) as launches:
        for quant in QUANT_TYPES.values():
            everything = quant.name in with_every_tile
            matrix = _dense(quant, everything or quant.name == "Q8_0")
            _experts(quant, everything or quant.name == "Q4_K")
            if everything or quant.name == "Q8_0":
                ops.embed(_longs(8), matrix, torch.bfloat16)
                ops.fill(
                    matrix, 0, 0, _new(1, 64, quant.row_bytes(matrix.columns), dtype=torch.uint8)
                )
        _scaled_experts()
        _uneven_ranks()
        _expert_slots()
        _attention()
        _indexer()
        _norms()
    with recording(target) as others:
        for quant in sorted(QUANT_TYPES.values(), key=lambda quant: quant.row_bytes(256)):
            _dense(quant, True)
            _experts(quant, True)
    # Some tiles are only for floats or for codebooks; the widest type stands for each.
    widest = {_tile_of(launch): launch for launch in others}
    covered = set(map(_tile_of, launches))
    return launches + [launch for tile, launch in widest.items() if tile not in covered]


def _tile_of(launch: KernelLaunch) -> tuple[str, object]:
    return launch.kernel.__name__, launch.options.get("TILE")


def _dense(quant: QuantType, every_tile: bool) -> PackedMatrix:
    layers = dense_layers(_TP)
    for name in ("qkv_a", "head", "o") if every_tile else ("o",):
        rows, columns = layers[name]
        parts = [ops.allocate(quant, 1, count, columns, "meta") for count in rows]
        for tokens in _EVERY_SIZE if every_tile else (1,):
            ops.linear(_new(tokens, columns), parts)
    if every_tile:
        for tokens in _EVERY_SIZE:
            ops.gated_mlp(_new(tokens, HIDDEN), *_feed_forward(quant, 1))
    return parts[0]


def _experts(quant: QuantType, every_tile: bool) -> None:
    shared = _feed_forward(QUANT_TYPES["Q8_0"], 1)
    for tokens in _EVERY_SIZE if every_tile else (1,):
        routes = _ints(tokens, CHOICES), _floats(tokens, CHOICES)
        ops.experts(_new(tokens, HIDDEN), *_feed_forward(quant, EXPERTS), *routes, 2.5, shared)


def _scaled_experts() -> None:
    parts = _feed_forward(QUANT_TYPES["NVFP4"], EXPERTS)
    gate, up, down = (replace(part, scales=_floats(EXPERTS)) for part in parts)
    for tokens in 1, 32, 8192:
        routes = _ints(tokens, CHOICES), _floats(tokens, CHOICES)
        ops.experts(_new(tokens, HIDDEN), gate, up, down, *routes, 2.5)


def _uneven_ranks() -> None:
    """Rank 0 of 3, 5 and 6, with as many shards of the cache."""
    cache, rope = _new(64, LATENT + ROPE), (_floats(64, ROPE), _longs(8))
    up, _, _ = _feed_forward(QUANT_TYPES["IQ2_XXS"], EXPERTS)
    down = _feed_forward(QUANT_TYPES["IQ3_XXS"], EXPERTS)[2]
    for tp in 3, 5, 6:
        heads, rule = -(-HEADS // tp), RoutingRule(CHOICES, pieces=8, ranks=tp)
        routes = ops.route(_floats(1, EXPERTS), _floats(EXPERTS), rule)
        ops.experts(
            _new(1, HIDDEN), up, up, down, *routes, 2.5, _feed_forward(QUANT_TYPES["Q8_0"], 1)
        )
        values = ops.allocate(QUANT_TYPES["Q8_0"], heads, 256, LATENT, "meta")
        for tokens in 1, 32:
            ops.shard_rows_of(_longs(tokens)[:, None], 0, tp)
            rows = ops.shard_rows_of(_ints(tokens, TOPK), 0, tp)
            queries = _new(tokens, heads * tp, LATENT), _new(tokens, heads * tp, ROPE)
            ops.attend_partial(*queries, *rope, cache, rows, 1 / 16)
            ops.merge_heads(_new(tokens, heads, tp, LATENT), _floats(tokens, heads, tp), values)


def _expert_slots() -> None:
    sizes = tuple(part.nbytes for part in _feed_forward(QUANT_TYPES["Q4_K"], 1))
    for experts, slots in (EXPERTS, 48), (683, 400):
        table = SlotTable.empty(experts, slots, torch.device("meta"))
        for evicts, spills in (True, False), (True, True), (False, True):
            _, copies = ops.admit_experts(_ints(1, CHOICES), _longs(1), table, evicts, spills)
        source, target = (_new(n * sum(sizes), dtype=torch.uint8) for n in (experts, slots))
        ops.copy_experts(copies[0], source, target, sizes)


def _feed_forward(quant: QuantType, stack: int) -> tuple[PackedMatrix, PackedMatrix, PackedMatrix]:
    up = ops.allocate(quant, stack, EXPERT_WIDTH // _TP, HIDDEN, "meta")
    return up, up, ops.allocate(quant, stack, HIDDEN, up.rows, "meta")


def _attention() -> None:
    for cache in _new(64, LATENT + ROPE), _new(64, FP8_ROW_BYTES, dtype=torch.uint8):
        norms, rope = (_floats(2048), _floats(LATENT)), (_floats(64, ROPE), _longs(8))
        ops.split_latents(_new(8, 2048 + LATENT + ROPE), norms, 1e-5, *rope, cache, _longs(8))
        for heads in 8, 16:
            keys, values = (
                ops.allocate(QUANT_TYPES["Q8_0"], heads, *shape, "meta")
                for shape in ((LATENT, 192), (256, LATENT))
            )
            for tokens in _EVERY_SIZE:
                queries = _new(tokens, heads, LATENT), _new(tokens, heads, ROPE)
                slots = _ints(tokens, TOPK)
                ops.sparse_attention(*queries, cache, slots, 1 / 16)
                ops.per_head(_new(tokens, heads, 256)[..., :192], keys)
                ops.attend(*queries, rope[0], rope[1], cache, slots, 1 / 16, values)


def _norms() -> None:
    for tokens in _EVERY_SIZE:
        x = _new(tokens, HIDDEN)
        for residual in None, x:
            for projection in None, _floats(INDEX_HEADS, HIDDEN), _floats(EXPERTS, HIDDEN):
                ops.add_norm(x, residual, _floats(HIDDEN), 1e-5, projection)
    ops.prefetch(_floats(EXPERTS, HIDDEN))
    ops.route(_floats(1, EXPERTS), _floats(EXPERTS), RoutingRule(CHOICES))


def _indexer() -> None:
    length = 1 << 17
    cache, table = _new(64, INDEX_PAGE_BYTES, dtype=torch.uint8), _ints(8, length)
    cos_sin, norm = _floats(length, ROPE), _floats(INDEX_DIM)
    ops.store_index_keys(cache, _longs(8), _new(8, INDEX_DIM), norm, norm, cos_sin, _longs(8))
    for tokens in 1, 512:
        queries = _new(tokens, INDEX_HEADS, INDEX_DIM), _floats(tokens, INDEX_HEADS)
        each = _longs(tokens)
        selection = ops.select_keys(*queries, cos_sin, each, cache, table, each, length, TOPK)
        ops.locate(selection, table, each)
