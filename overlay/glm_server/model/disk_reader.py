"""Streams slices of tensors from disk to a device, through a few reused buffers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from glm_server.base.errors import Refusal
from glm_server.checkpoint.header import DOWNLOAD_AGAIN
from glm_server.checkpoint.stamps import changed, stamp_of
from glm_server.planning.kernel_memory import PACKED_ROWS
from glm_server.planning.placement import Slice

CHUNK_BYTES = 32 << 20
READERS = 4


@dataclass(frozen=True)
class Chunk:
    """Whole matrices of a slice, or some rows of one. Both ranges are relative to the slice."""

    slice: Slice
    matrices: range
    rows: range

    @property
    def shape(self) -> tuple[int, int, int]:
        row_bytes = self.slice.tensor.type.row_bytes(len(self.slice.columns))
        return len(self.matrices), len(self.rows), row_bytes


def chunks_of(part: Slice) -> Iterator[Chunk]:
    # Rows past the tensor's end are padding.
    rows = min(part.rows.stop, part.matrix_rows) - part.rows.start
    fitting = CHUNK_BYTES // part.tensor.type.row_bytes(part.tensor.shape[-1])
    row_step = max(fitting // PACKED_ROWS, 1) * PACKED_ROWS
    matrix_step = max(row_step // max(rows, 1), 1)
    for matrix in range(0, part.stack, matrix_step):
        matrices = range(matrix, min(matrix + matrix_step, part.stack))
        for row in range(0, rows, row_step):
            yield Chunk(part, matrices, range(row, min(row + row_step, rows)))


def stream(chunks: Iterable[Chunk], device: torch.device) -> Generator[Tensor, None, None]:
    """Yields each chunk's bytes, valid until the next is requested. Threads read ahead."""
    idle = [_Buffer(device) for _ in range(READERS + 1)]
    reading: deque[tuple[_Buffer, Future[Tensor]]] = deque()

    def oldest() -> Iterator[Tensor]:
        buffer, future = reading.popleft()
        yield buffer.to_device(future.result())
        idle.append(buffer)

    with ThreadPoolExecutor(READERS) as pool:
        for chunk in chunks:
            if not idle:
                yield from oldest()
            buffer = idle.pop()
            reading.append((buffer, pool.submit(buffer.read, chunk)))
        while reading:
            yield from oldest()


class _Buffer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        self._staged = self._allocate(CHUNK_BYTES)
        self._whole_rows = np.empty(0, np.uint8)

    def _allocate(self, size: int) -> Tensor:
        pinned = self._copied is not None
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def to_device(self, staged: Tensor) -> Tensor:
        copy = staged.to(self._device, non_blocking=True)
        if self._copied is not None:
            self._copied.record()
        return copy

    def read(self, chunk: Chunk) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        count, rows, width = chunk.shape
        if count * rows * width > len(self._staged):
            self._staged = self._allocate(count * rows * width)
        staged = self._staged[: count * rows * width].view(chunk.shape)
        tensor = chunk.slice.tensor
        stride = tensor.type.row_bytes(tensor.shape[-1])
        if width == stride:
            _read_rows(chunk, staged.numpy())
            return staged
        # A rank's columns of a row are far smaller than a disk page, so reading whole rows costs no
        # more.
        if count * rows * stride > len(self._whole_rows):
            self._whole_rows = np.empty(max(count * rows * stride, CHUNK_BYTES), np.uint8)
        whole = self._whole_rows[: count * rows * stride].reshape(count, rows, stride)
        _read_rows(chunk, whole)
        for matrix, source, target in zip(chunk.matrices, whole, staged.numpy(), strict=True):
            start = tensor.type.row_bytes(chunk.slice.corner(matrix)[2])
            np.copyto(target, source[:, start : start + width])
        return staged


def _read_rows(chunk: Chunk, into: np.ndarray) -> None:
    part, tensor = chunk.slice, chunk.slice.tensor
    try:
        with Path(tensor.file).open("rb", buffering=0) as file:
            for matrix, rows in zip(chunk.matrices, into, strict=True):
                source, first_row, _ = part.corner(matrix)
                row = source * part.matrix_rows + first_row + chunk.rows.start
                offset, rest = tensor.offset + row * into.shape[2], rows.reshape(-1).data
                while rest:
                    if not (count := os.preadv(file.fileno(), [rest], offset)):
                        raise Refusal(tensor.file, "it shrank while loading", DOWNLOAD_AGAIN)
                    offset, rest = offset + count, rest[count:]
            if tensor.stamp and stamp_of(file.fileno()) != tensor.stamp:
                raise changed(tensor.file)
    except OSError as error:
        raise Refusal(tensor.file, f"cannot be read: {error.strerror}", "check the disk") from None
