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
from glm_server.kernels.triton.quant import decoders
from glm_server.kernels.triton.quant.fields import FIELDS, ZERO, Bits
from glm_server.planning.kernel_memory import PACKED_COLUMNS, PACKED_ROWS

STEP = 128
_LISTED = ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")


@dataclass(frozen=True, repr=False)
class Format:
    """A constexpr argument of the kernels."""

    name: str
    decode: Any
    widths: tuple[int, ...]  # of each field, in bits for 32 weights
    listed: bytes | None  # a codebook small enough for registers
    grid_words: int  # of a larger one

    @property
    def tile_words(self) -> int:
        """Of 16 rows by 256 columns."""
        return 4 * sum(self.widths)

    @property
    def gain(self) -> float:
        """What a product with its bf16 weights is still to be multiplied by."""
        return decoders.GRID_GAIN if self.name.startswith(("IQ2", "IQ3")) else 1.0

    @property
    def cache_key(self) -> str:
        """Triton's disk cache asks for this, and cannot see the decoder's source otherwise."""
        return f"{self.decode.cache_key}{self.widths}{self.listed!r}"

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return format_of, (QUANT_TYPES[self.name],)


def stored_as(quant: QuantType) -> QuantType:
    """Base-3 digits are no permutation of bits, so TQ1_0 is rewritten as TQ2_0."""
    return QUANT_TYPES["TQ2_0"] if quant.name == "TQ1_0" else quant


@functools.cache
def format_of(quant: QuantType) -> Format:
    quant = stored_as(quant)
    listed = None
    if quant.name in _LISTED:
        values = _gguf_type(quant.name.replace("_XS", "_NL")).kvalues
        listed = np.array(values, dtype=np.int8).tobytes()
    grid = codebook(quant, torch.device("cpu"), False)
    grid_words = 0 if grid is None else grid.numel()
    widths = tuple(field.size // 8 for field in _fields(quant))
    return Format(quant.name, getattr(decoders, quant.name.lower()), widths, listed, grid_words)


@functools.cache
def codebook(quant: QuantType, device: torch.device, wide: bool) -> torch.Tensor | None:
    """The grid of an IQ1, IQ2 or IQ3 type, as int32 words; or if `wide`, IQ2's or IQ3's as bf16."""
    if not quant.name.startswith("IQ") or quant.name in _LISTED:
        return None
    kind = _gguf_type(quant.name)
    kind.init_grid()
    grid = torch.from_numpy(kind.grid[0, 0])
    if quant.name.startswith("IQ1"):
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])
        return ((grid.long() + 1) << shifts).sum(1).int().to(device)
    return (grid.bfloat16() if wide else grid.to(torch.uint8).view(torch.int32)).to(device)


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
