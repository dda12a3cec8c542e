"""The loop that every quantized matmul split_k: load fields, decode, multiply.

Tensors here have one entry for each thread, in the order [repeat][warp][lane]. Loaded that way,
a thread's words are already its own part of the mma operand, so decoded weights never pass
through shared memory. The dot is batched over warps, which pins a warp to its own rows.
"""

import triton
import triton.language as tl

from glm_server.kernels.triton.quant.tile_loads import decode


@triton.jit
def thread_ids(TILE: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, TILE.repeats * TILE.warps * 32)
    return thread // (32 * TILE.warps), thread // 32 % TILE.warps, thread % 32


@triton.jit
def _weights_operand(weights: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """[threads, 2, 32, matrices] to [warps, matrices * rows, 128].

    Any order of columns will do if both operands share it. Column 32 c + 8 j + 4 p + 2 q + e goes
    to 32 j + 16 q + 4 c + 2 p + e: Triton's lowering then leaves every value in its register.
    """
    matrices: tl.constexpr = weights.shape[3]
    weights = weights.reshape(TILE.repeats, TILE.warps, 8, 4, 2, 4, 2, 2, 2, matrices)
    weights = weights.permute(1, 9, 0, 4, 2, 5, 7, 3, 6, 8)
    return weights.reshape(TILE.warps, matrices * TILE.repeats * 16, 128)


@triton.jit
def input_ids(TILE: tl.constexpr, PRIVATE: tl.constexpr) -> tl.tuple:
    """The warp, token and first column of each 16-byte piece of a step's inputs, as [pieces, 1].

    With one stage, each thread loads its own pieces. With more, this is their order in shared
    memory. Neighbours then share a 32-byte sector, since copying halves would read L2 twice.
    """
    warps: tl.constexpr = TILE.warps if PRIVATE or TILE.stages == 1 else 1
    piece = tl.arange(0, warps * TILE.tokens * 16)[:, None]
    if TILE.stages == 1:
        warp, token = piece // 32 % warps, piece // (128 * warps) * 8 + piece // 4 % 8
        group, run = piece % 4, piece // (32 * warps) % 4
    else:
        warp, token = piece // (16 * TILE.tokens), piece // 16 % TILE.tokens
        group, run = piece // 2 % 4, piece // 8 % 2 * 2 + piece % 2
    return warp, token, group * 32 + run * 8


@triton.jit
def _inputs_operand(pieces: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    warps: tl.constexpr = pieces.shape[0] // (16 * TILE.tokens)
    if TILE.stages == 1:
        pieces = pieces.reshape(TILE.tokens // 8, 4, warps, 8, 4, 2, 2, 2)
        pieces = pieces.permute(2, 1, 6, 4, 5, 7, 0, 3)
    else:
        pieces = pieces.reshape(warps, TILE.tokens, 2, 4, 2, 2, 2, 2)
        pieces = pieces.permute(0, 2, 4, 6, 3, 5, 7, 1)
    return pieces.reshape(warps, 128, TILE.tokens).broadcast_to(TILE.warps, 128, TILE.tokens)


@triton.jit
def multiply(
    x: tl.tensor,
    present: tl.tensor,
    strip: tl.tensor,
    lut: tl.tensor,
    FORMAT: tl.constexpr,
    up_strip: tl.tensor,
    up_lut: tl.tensor,
    UP: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[warps, matrices * rows, tokens]. `x` points at the row of each piece of `input_ids`.

    With TILE.split each warp takes different columns, and the caller sums over the warps.
    """
    turns: tl.constexpr = TILE.warps if TILE.split else 1
    steps: tl.constexpr = (COLUMNS + 127) // 128
    _, warp, lane = thread_ids(TILE)
    x_warp, _, x_column = input_ids(TILE, x.shape[0] > 16 * TILE.tokens)
    columns = x_warp % turns * 128 + x_column + tl.arange(0, 8)[None, :]
    rows: tl.constexpr = 16 * TILE.repeats * (1 if UP is None else 2)
    total = tl.full([TILE.warps, rows, TILE.tokens], 0, tl.float32)
    for first in tl.range(0, steps, turns, num_stages=TILE.stages, loop_unroll_factor=TILE.unroll):
        step = first + warp % turns
        inside = present
        if COLUMNS % (128 * turns):
            step = tl.minimum(step, steps - 1)
            inside = present & (first * 128 + columns < COLUMNS)
        inputs = _inputs_operand(tl.load(x + (first * 128 + columns), inside, 0.0), TILE)
        weights = decode(strip, lut, lane, step, FORMAT, tl.bfloat16)
        if UP is None:
            weights = weights.reshape(lane.shape[0], 2, 32, 1)
        else:
            weights = tl.join(weights, decode(up_strip, up_lut, lane, step, UP, tl.bfloat16))
        total = tl.dot(_weights_operand(weights, TILE), inputs, total)
    gains = FORMAT.gain
    if UP is not None:
        gains = tl.where(tl.arange(0, rows)[None, :, None] < rows // 2, FORMAT.gain, UP.gain)
    return total * gains


@triton.jit
def add_warps(total: tl.tensor) -> tl.tensor:
    """The sum over the first axis. A plain tl.sum would have a bank conflict for each warp."""
    warps: tl.constexpr = total.shape[0]
    if warps == 1:
        return total
    else:
        rows: tl.constexpr = total.shape[1]
        tokens: tl.constexpr = total.shape[2]
        even, odd = tl.split(total.permute(2, 1, 0).reshape(tokens, rows, warps // 2, 2))
        return tl.sum(even + odd, 2).permute(1, 0).reshape(1, rows, tokens)
