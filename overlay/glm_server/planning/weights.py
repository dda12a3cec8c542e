"""The bytes of weights that the fullest rank holds."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

from glm_server.checkpoint.local import Model
from glm_server.checkpoint.model import GgufModel
from glm_server.checkpoint.safetensors import SafetensorsModel
from glm_server.planning.kernel_memory import packed_size
from glm_server.planning.placement import Placement, Slice, Storage, float_type, place, place_draft

_SPLIT = re.compile(r"(q_b|kv_b|\.o|gate|up|down)_proj|embed_tokens|lm_head")
_KEPT_IN_FLOAT32 = re.compile(r"weights_proj|k_norm|correction_bias")


@dataclass(frozen=True)
class Weights:
    bytes: int
    repeated: int  # the part of them that every rank of a stage holds too
    experts: int  # the part in routed experts
    embedding: int


@functools.lru_cache(4096)
def weights_of(model: Model, tp: int, layers: range, item_bytes: int, repacked: bool) -> Weights:
    """`item_bytes` is the size of the model's dtype; the Triton kernels hold weights `repacked`.

    `layers` may end with the NextN block.
    """
    if isinstance(model, GgufModel):
        trunk = range(layers.start, min(layers.stop, model.config.num_hidden_layers))
        draft = place_draft(model, tp) if trunk != layers else []
        parts = [
            (placement.target, _placed_bytes(placement, item_bytes, repacked), _is_whole(placement))
            for placement in place(model, tp, 0, trunk) + draft
        ]
    else:
        parts = _stored_parts(model, tp, layers, item_bytes)
    repeated = sum(size for _, size, whole in parts if whole) if tp > 1 else 0
    sizes = (sum(size for name, size, _ in parts if kind in name) for kind in (".experts", "embed"))
    return Weights(sum(size for _, size, _ in parts), repeated, *sizes)


def _placed_bytes(placement: Placement, item_bytes: int, repacked: bool) -> int:
    return sum(
        _slice_bytes(part, placement.storage, item_bytes, repacked) for part in placement.slices
    )


def _slice_bytes(part: Slice, storage: Storage, item_bytes: int, repacked: bool) -> int:
    if storage is Storage.FLOAT32:
        return 4 * part.weights
    quant, rows, columns = part.tensor.type, len(part.rows), len(part.columns)
    if storage is Storage.TRANSPOSED:
        quant, rows, columns = float_type(item_bytes), columns, rows
    scales = 4 * part.stack if part.scale and storage is Storage.PACKED else 0
    return scales + (
        packed_size(quant, part.stack, rows, columns) if repacked else quant.row_bytes(part.weights)
    )


def _is_whole(placement: Placement) -> bool:
    return all(part.file_bytes == part.tensor.bytes for part in placement.slices)


def _stored_parts(
    model: SafetensorsModel, tp: int, layers: range, item_bytes: int
) -> list[tuple[str, int, bool]]:
    """sglang's own loader places these; this follows its rules by tensor name."""
    parts = []
    for layer in layers:
        for name, tensor in model.by_layer[layer]:
            if ".indexer." in name and not model.config.runs_indexer(layer):
                continue
            values, size = math.prod(tensor.shape), tensor.bytes
            if tensor.type in ("BF16", "F16", "F32") and "scale" not in name:
                size = values * (4 if _KEPT_IN_FLOAT32.search(name) else item_bytes)
            if name.endswith("kv_b_proj.weight"):
                size += values * item_bytes  # sglang keeps a second, absorbed copy
            whole = not (tensor.shape and _SPLIT.search(name))
            parts.append((name, size if whole else size // tp, whole))
    return parts
