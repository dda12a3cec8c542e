"""Rotary position embedding, for the kernels that fuse it."""

import triton
import triton.language as tl


@triton.jit
def rotate(values: tl.tensor, angles: tl.tensor) -> tl.tensor:
    """Rope on the first 32 pairs of each row. `angles` points at each row's cosines."""
    rows: tl.constexpr = values.shape[0]
    pairs: tl.constexpr = values.shape[1] // 2
    pair = tl.arange(0, pairs)[None, :]
    cos = tl.load(angles[:, None] + pair, pair < 32, 1.0)
    sin = tl.load(angles[:, None] + 32 + pair, pair < 32, 0.0)
    even, odd = tl.split(values.reshape(rows, pairs, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(rows, 2 * pairs)
