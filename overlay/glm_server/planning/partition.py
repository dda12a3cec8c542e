"""How a layer's heads and widths are shared among ranks that may not divide them."""

from __future__ import annotations

import math

from glm_server.checkpoint.model import GgufModel
from glm_server.planning.kernel_memory import PACKED_COLUMNS, PACKED_ROWS

MOST_UNEVEN_RANKS = 8


def partition(size: int, unit: int, tp: int, rank: int) -> range:
    """In whole units. The first ranks get the extra ones, so rank 0 is always the fullest."""
    each, extra = divmod(size // unit, tp)
    start, stop = ((n * each + min(n, extra)) * unit for n in (rank, rank + 1))
    return range(start, stop)


def heads_of_rank(model: GgufModel, block: str, tp: int, rank: int) -> range:
    """A rank's heads must be whole quantized blocks of `attn_output`."""
    columns = model.tensors[f"{block}attn_output.weight"].type.block_weights
    unit = columns // math.gcd(columns, model.config.v_head_dim)
    return partition(model.config.num_attention_heads, unit, tp, rank)


def width_unit(model: GgufModel, down: str, tp: int) -> int:
    """An equal share if there is one. Else a width that the kernels need not pad, if possible."""
    width, block = model.tensors[down].shape[-1], model.tensors[down].type.block_weights
    if width % (tp * block) == 0:
        return width // tp
    sizes = (PACKED_COLUMNS >> n for n in range((PACKED_COLUMNS // PACKED_ROWS).bit_length()))
    units = [size for size in sizes if size % block == 0 and width % size == 0] or [width]
    return next((unit for unit in units if width // unit >= tp), units[-1])


def expert_pieces(model: GgufModel, block: str, tp: int) -> int | None:
    """Into how many pieces each routed expert is cut, to be dealt out to the ranks in rotation.

    None if each rank has an equal slice. Unequal ones would make six ranks as slow as four.
    """
    if (down := f"{block}ffn_down_exps.weight") not in model.tensors:
        return None
    pieces = model.tensors[down].shape[-1] // width_unit(model, down, tp)
    return None if pieces == tp else pieces
