"""Starting a kernel while the one before it still runs: programmatic dependent launch, from SM90.

`launch` sets OVERLAP for a kernel that has it. Such a kernel may touch only weights until it has
called `await_inputs`, and every one of its programs must call that.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """In this order, at most one kernel waits behind the one that runs."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(start: tl.tensor, words: tl.tensor) -> None:
    """Asks for `words` of weights, a multiple of four, to be brought into L2. From SM90."""
    code: tl.constexpr = (
        "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
        "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    operands = [start.to(tl.int64), tl.cast(words * 4, tl.int32)]
    tl.inline_asm_elementwise(code, "=&r,l,r", operands, tl.int32, False, 1)
