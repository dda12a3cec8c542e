"""A codebook copied into shared memory, where a look-up needs only a 32-bit address."""

import triton
import triton.language as tl


@triton.constexpr_function
def _copy_code(words: int, threads: int) -> str:
    """Every codebook is a multiple of 256 words, so the copying threads divide it evenly."""
    copiers = min(threads, 256)
    copies = "".join(
        f"ld.global.nc.b32 word, [from+{4 * first}]; st.shared.b32 [to+{4 * first}], word;"
        for first in range(0, words, copiers)
    )
    return (
        f"{{ .shared .align 16 .b32 grid[{words}]; .reg .b32 to, word; .reg .b64 from;"
        f"mov.u32 to, %tid.x; and.b32 to, to, {copiers - 1}; mad.wide.u32 from, to, 4, $1;"
        f"mov.u32 $0, grid; mad.lo.u32 to, to, 4, $0; {copies} bar.sync 0; }}"
    )


@triton.jit
def grid_for(lut: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """`lut`, or with TILE.shared_grid the address of a copy."""
    if TILE.shared_grid and FORMAT.grid_words > 0:
        code: tl.constexpr = _copy_code(FORMAT.grid_words, 32 * TILE.warps)
        return tl.inline_asm_elementwise(code, "=&r,l", [lut.to(tl.int64)], tl.int32, False, 1)
    else:
        return lut
