"""Streams slices of tensors from disk to a device, through a few reused buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from glm_server.checkpoint.rows import read_rows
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
        part = chunk.slice
        for matrix, into in zip(chunk.matrices, staged.numpy(), strict=True):
            source, row, column = part.corner(matrix)
            read_rows(part.tensor, source * part.matrix_rows + row + chunk.rows.start, column, into)
        return staged
