"""Divides a layer's heads and widths among ranks, whose number need not divide them evenly."""

from __future__ import annotations

import math

from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.kernel_memory import PACKED_COLUMNS, PACKED_ROWS

MOST_UNEVEN_RANKS = 8


def partition(size: int, unit: int, tp: int, rank: int) -> range:
    """`rank`'s part of `size`, in whole units.

    The first ranks get the extra units, so rank 0 always has the most.
    """
    each, extra = divmod(size // unit, tp)
    start, stop = ((n * each + min(n, extra)) * unit for n in (rank, rank + 1))
    return range(start, stop)


def heads_of_rank(model: Checkpoint, block: str, tp: int, rank: int) -> range:
    """A rank's heads must be whole quantized blocks of `attn_output`."""
    columns = model.tensors[f"{block}attn_output.weight"].type.block_weights
    unit = columns // math.gcd(columns, model.config.v_head_dim)
    return partition(model.config.num_attention_heads, unit, tp, rank)


def width_unit(model: Checkpoint, down: str, tp: int) -> int:
    """The unit in which an MLP's width is divided among ranks.

    It is width / tp if that makes whole quantized blocks. Otherwise it is, where possible, a width
    that the kernels need not pad.
    """
    width, block = model.tensors[down].shape[-1], model.tensors[down].type.block_weights
    if width % (tp * block) == 0:
        return width // tp
    sizes = (PACKED_COLUMNS >> n for n in range((PACKED_COLUMNS // PACKED_ROWS).bit_length()))
    units = [size for size in sizes if size % block == 0 and width % size == 0] or [width]
    return next((unit for unit in units if width // unit >= tp), units[-1])


def expert_pieces(model: Checkpoint, block: str, tp: int) -> int | None:
    """Into how many pieces each routed expert is cut, to be dealt to the ranks round-robin.

    None if every rank can hold an equal slice of every expert. Unequal slices would make six ranks
    as slow as four.
    """
    if (down := f"{block}ffn_down_exps.weight") not in model.tensors:
        return None
    pieces = model.tensors[down].shape[-1] // width_unit(model, down, tp)
    return None if pieces == tp else pieces
