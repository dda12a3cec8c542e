"""Where a tensor's bytes are. `rows.py` reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from glm_server.checkpoint.quant_types import QuantType
from glm_server.checkpoint.stamps import Stamp

MAX_HEADER_BYTES = 256 << 20
DOWNLOAD_AGAIN = "download this file again"


class StoredTensor(NamedTuple):
    """An entry in a safetensors header. A full-size model has over 200,000."""

    type: str
    shape: tuple[int, ...]
    file: str
    offset: int
    bytes: int
    stamp: Stamp | None


class StoredMatrix(NamedTuple):
    """One module's weights in safetensors, which keep codes and scales in separate tensors."""

    codes: StoredTensor
    scales: StoredTensor | None = None
    global_scale: StoredTensor | None = None  # NVFP4's
    global_scale_divides: bool = False  # in compressed-tensors; in ModelOpt it multiplies


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as a GGUF has it: rows of blocks, each with its own scale, and experts stacked."""

    name: str
    shape: tuple[int, ...]  # in torch's order
    type: QuantType
    file: str
    offset: int  # from the start of the file
    # A local file's stamp when its header was read.
    stamp: Stamp | None = field(default=None, compare=False)
    # From safetensors, its rows are put together from these, one for each stacked matrix.
    matrices: tuple[StoredMatrix, ...] = field(default=(), compare=False, repr=False)

    @property
    def bytes(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))
