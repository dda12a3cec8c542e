"""Reads placements into the kernels' packed matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from glm_server.checkpoint.quant_types import round_up
from glm_server.checkpoint.rows import read_scales
from glm_server.kernels.ops import Ops, PackedMatrix
from glm_server.model.disk_reader import chunks_of, stream
from glm_server.planning.placement import Placement, Slice, Storage

_ALIGNMENT = 256


def read_matrices(
    placements: Sequence[Placement],
    ops: Ops,
    device: torch.device,
    advance: Callable[[int], None],
) -> Iterator[tuple[Placement, tuple[PackedMatrix, ...]]]:
    """Yields a matrix for each slice of each placement, calling `advance` with the bytes read.

    Matrices that stay packed share one buffer. The caller converts the others, and frees them.
    """
    # The meta device holds no values, so a model of any size can be placed there unread.
    chunks = (lambda part: iter(())) if device.type == "meta" else chunks_of
    parts = [part for placement in placements for part in placement.slices]
    kept = [part for each in placements if each.storage is Storage.PACKED for part in each.slices]
    views = iter(_in_one_buffer(kept, ops, device))
    with closing(stream((chunk for part in parts for chunk in chunks(part)), device)) as blocks:
        for placement in placements:
            matrices = []
            for part in placement.slices:
                is_packed = placement.storage is Storage.PACKED
                matrix = next(views) if is_packed else _allocate(part, part.stack, ops, device)
                for chunk in chunks(part):
                    ops.fill(matrix, chunk.matrices.start, chunk.rows.start, next(blocks))
                    advance(math.prod(chunk.shape))
                matrices.append(replace(matrix, scales=_scales(part, device)))
            yield placement, tuple(matrices)


def _allocate(part: Slice, stack: int, ops: Ops, device: torch.device) -> PackedMatrix:
    return ops.allocate(part.tensor.type, stack, len(part.rows), len(part.columns), device)


def _in_one_buffer(parts: Sequence[Slice], ops: Ops, device: torch.device) -> list[PackedMatrix]:
    """Allocates all `parts` in one buffer.

    torch rounds each large allocation up to 2 MiB, which would waste 1% of the weights' size.
    """
    empty = [_allocate(part, 0, ops, device) for part in parts]
    sizes = [
        part.stack * math.prod(like.data.shape[1:]) * like.data.itemsize
        for part, like in zip(parts, empty, strict=True)
    ]
    padded = [round_up(size, _ALIGNMENT) for size in sizes]
    buffers = torch.zeros(sum(padded), dtype=torch.uint8, device=device).split(padded)
    return [
        replace(
            like,
            stack=part.stack,
            data=buffer[:size].view(like.data.dtype).view(part.stack, *like.data.shape[1:]),
        )
        for part, like, buffer, size in zip(parts, empty, buffers, sizes, strict=True)
    ]


def _scales(part: Slice, device: torch.device) -> torch.Tensor | None:
    if (scale := part.scale) is None:
        return None
    each = np.broadcast_to(read_scales(scale), part.matrices_in_tensor)
    return torch.tensor(each[[part.corner(n)[0] for n in range(part.stack)]], device=device)
