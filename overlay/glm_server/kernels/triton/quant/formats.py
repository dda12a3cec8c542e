"""The packed layout, and what the kernels need to know about each type.

A stack is [matrix][16 rows][256 columns][field]. Within a field the words lie in the order in
which one warp's threads need them for mma.sync: thread 4 g + c holds rows g and g + 8 of the
c-th group of 32 columns, for each of the two steps of 128 columns.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES, QuantType
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.quant import decoders
from glm_server.kernels.triton.quant.fields import FIELDS, ZERO, Bits
from glm_server.planning.kernel_memory import PACKED_COLUMNS, PACKED_ROWS

STEP = 128
_CODEBOOK_IN_REGISTERS = ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")


@dataclass(frozen=True, repr=False)
class Format:
    """A constexpr argument of the kernels."""

    name: str
    decode: Any
    widths: tuple[int, ...]  # of each field, in bits for 32 weights
    register_codebook: bytes | None  # a codebook small enough for registers
    grid_words: int  # the size of a codebook that is read from memory

    @property
    def tile_words(self) -> int:
        """The size of a tile of 16 rows by 256 columns."""
        return 4 * sum(self.widths)

    @property
    def gain(self) -> float:
        """The factor that the decoder leaves for the matmul to apply to its result."""
        return decoders.GRID_GAIN if self.name.startswith(("IQ2", "IQ3")) else 1.0

    @property
    def cache_key(self) -> str:
        """Puts the decoder's source into the key of Triton's disk cache."""
        return f"{self.decode.cache_key}{self.widths}{self.register_codebook!r}"

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (QUANT_TYPES[self.name],)


def stored_as(quant: QuantType) -> QuantType:
    """Repacking only moves bits, so TQ1_0's base-3 digits are first rewritten as TQ2_0."""
    return QUANT_TYPES["TQ2_0"] if quant.name == "TQ1_0" else quant


@functools.cache
def format_of(quant: QuantType) -> Format:
    quant = stored_as(quant)
    register_codebook = None
    if quant.name in _CODEBOOK_IN_REGISTERS:
        values = _gguf_type(quant.name.replace("_XS", "_NL")).kvalues
        register_codebook = np.array(values, dtype=np.int8).tobytes()
    grid = codebook(quant, torch.device("cpu"), False)
    grid_words = 0 if grid is None else grid.numel()
    widths = tuple(field.size // 8 for field in _fields(quant))
    return Format(
        quant.name, getattr(decoders, quant.name.lower()), widths, register_codebook, grid_words
    )


@functools.cache
def codebook(quant: QuantType, device: torch.device, wide: bool) -> torch.Tensor | None:
    """The grid of an IQ1, IQ2 or IQ3 type, as int32 words; or if `wide`, IQ2's or IQ3's as bf16."""
    if not quant.name.startswith("IQ") or quant.name in _CODEBOOK_IN_REGISTERS:
        return None
    kind = _gguf_type(quant.name)
    kind.init_grid()
    grid = torch.from_numpy(kind.grid[0, 0])
    if quant.name.startswith("IQ1"):
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])
        return ((grid.long() + 1) << shifts).sum(1).int().to(device)
    return (grid.bfloat16() if wide else grid.to(torch.uint8).view(torch.int32)).to(device)


def pointers(
    part: PackedMatrix | None, wide_grid: bool = False
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The weights and their look-up table: a codebook, or for NVFP4 each matrix's scale."""
    if part and part.scales is not None:
        return part.data, part.scales
    return (part.data, codebook(part.quant, part.data.device, wide_grid)) if part else (None, None)


@functools.cache
def bit_sources(quant: QuantType, device: torch.device) -> torch.Tensor:
    """For each bit of a packed tile: its row times 2**16 plus its bit in that row's 256 weights."""
    rows = np.arange(PACKED_ROWS) << 16
    tile = []
    for field in _fields(quant):
        sources = np.where(field == ZERO, ZERO, np.add.outer(rows, field))
        tile.append(_in_thread_order(sources).ravel())
    return torch.from_numpy(np.concatenate(tile)).int().to(device)


def _in_thread_order(field: Bits) -> Bits:
    if field.ndim == 2:
        return field.reshape(2, 8, 16).transpose(1, 0, 2)
    if field.ndim == 4:  # row, step, 1, bit
        return field.reshape(2, 8, 2, 16).transpose(2, 1, 0, 3)
    width = field.shape[-1]
    field = field.reshape(2, 8, 2, 4, width)  # row // 8, row % 8, step, group, bit
    if width == 8:  # too few bits for a word, so the two steps share one
        return field.transpose(1, 3, 0, 2, 4)
    words = field.transpose(2, 1, 3, 0, 4).reshape(2, 32, min(4, width // 16), -1, 32)
    return words.transpose(0, 3, 1, 2, 4)  # step, 16-byte load, thread, word, bit


def _fields(quant: QuantType) -> list[Bits]:
    bits = np.arange(8 * quant.row_bytes(PACKED_COLUMNS))
    return FIELDS[quant.name](bits.reshape(-1, quant.block_bytes, 8))


def _gguf_type(name: str) -> Any:
    from gguf import quants  # takes seconds

    return getattr(quants, name)
