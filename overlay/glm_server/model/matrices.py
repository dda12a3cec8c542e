"""Reads placements into the kernels' packed matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from glm_server.kernels.ops import Ops, PackedMatrix
from glm_server.model.staging import chunks_of, stream
from glm_server.planning.placement import Placement, Slice


def read_matrices(
    placements: Sequence[Placement],
    ops: Ops,
    device: torch.device,
    advance: Callable[[int], None],
) -> Iterator[tuple[Placement, tuple[PackedMatrix, ...]]]:
    """Yields a matrix for each slice of each placement, calling `advance` with the bytes read."""
    # The meta device holds no values, so a model of any size can be placed there unread.
    chunks = (lambda part: iter(())) if device.type == "meta" else chunks_of
    parts = [part for placement in placements for part in placement.slices]
    with closing(stream((chunk for part in parts for chunk in chunks(part)), device)) as blocks:
        for placement in placements:
            matrices = []
            for part in placement.slices:
                rows, columns = len(part.rows), len(part.columns)
                matrix = ops.allocate(part.tensor.type, part.stack, rows, columns, device)
                for chunk in chunks(part):
                    ops.fill(matrix, chunk.matrices.start, chunk.rows.start, next(blocks))
                    advance(math.prod(chunk.shape))
                matrices.append(replace(matrix, scales=_scales(part, device)))
            yield placement, tuple(matrices)


def _scales(part: Slice, device: torch.device) -> torch.Tensor | None:
    if (scale := part.scale) is None:
        return None
    stored = np.fromfile(scale.file, np.float32, scale.shape[0], offset=scale.offset)
    each = np.broadcast_to(stored, part.matrices_in_tensor)
    return torch.tensor(each[[part.corner(n)[0] for n in range(part.stack)]], device=device)
