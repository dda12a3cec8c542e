"""Valid random weights: written into a file, or made on the device in place of reading one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.tensors import TensorInfo
from glm_server.kernels import samples
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.planning.placement import Placement, Slice

# Only this many experts get distinct weights, and the rest are copies, each in its own memory.
_DISTINCT_EXPERTS = 16
_WRITERS = 8


def _blocks(
    tensor: TensorInfo, stack: int, rows: int, columns: int, device: torch.device
) -> Tensor:
    if len(tensor.shape) == 1:  # a norm's weights, scales, or a bias
        value = float(not tensor.name.endswith("bias"))
        return torch.full((1, 1, columns), value, device=device).view(torch.uint8)
    if "_exps" in tensor.name:
        stack = min(stack, _DISTINCT_EXPERTS)
    return samples.random_blocks(tensor.type, stack, rows, columns, device)


def fill_files(gguf: Checkpoint, device: torch.device) -> Checkpoint:
    """Returns the model as it then is, since a loader refuses files that changed under it."""

    def write(tensor: TensorInfo, data: memoryview) -> None:
        with Path(tensor.file).open("r+b") as file:
            file.seek(tensor.offset, os.SEEK_SET)
            file.writelines([data] * (tensor.bytes // len(data)))

    with ThreadPoolExecutor(_WRITERS) as pool:
        writes = []
        for tensor in gguf.tensors.values():
            stack, rows, columns = (1, 1, *tensor.shape)[-3:]
            blocks = _blocks(tensor, stack, rows, columns, device)
            writes.append(pool.submit(write, tensor, blocks.flatten().cpu().numpy().data))
    for each in writes:
        each.result()
    return open_model(Path(gguf.files[0]))


def random_matrices(
    placements: Sequence[Placement], ops: Ops, device: torch.device, advance: Callable[[int], None]
) -> Iterator[tuple[Placement, tuple[PackedMatrix, ...]]]:
    def matrix_of(part: Slice) -> PackedMatrix:
        sizes = part.stack, len(part.rows), len(part.columns)
        matrix = ops.allocate(part.tensor.type, *sizes, device)
        blocks = _blocks(part.tensor, *sizes, device)
        ops.fill(matrix, 0, 0, blocks)
        first, *repeats = matrix.data.split(len(blocks))
        for repeat in repeats:
            repeat.copy_(first[: len(repeat)])
        return replace(matrix, scales=torch.ones(part.stack, device=device) if part.scale else None)

    for placement in placements:
        yield placement, tuple(map(matrix_of, placement.slices))
