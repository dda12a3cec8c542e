"""The bytes of weights that the fullest rank holds."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.kernel_memory import packed_size
from glm_server.planning.placement import Placement, Slice, Storage, float_type, place, place_draft


@dataclass(frozen=True)
class Weights:
    bytes: int
    repeated: int  # the part of them that every rank of a stage holds too
    experts: int  # the part in routed experts
    embedding: int


@functools.lru_cache(4096)
def weights_of(
    model: Checkpoint, tp: int, layers: range, item_bytes: int, repacked: bool
) -> Weights:
    """`item_bytes` is the size of the model's dtype; the Triton kernels hold weights `repacked`.

    `layers` may end with the NextN block.
    """
    trunk = range(layers.start, min(layers.stop, model.config.num_hidden_layers))
    draft = place_draft(model, tp) if trunk != layers else []
    parts = [
        (placement.target, _placed_bytes(placement, item_bytes, repacked), _is_whole(placement))
        for placement in place(model, tp, 0, trunk) + draft
    ]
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
