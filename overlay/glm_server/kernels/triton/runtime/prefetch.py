"""Brings weights into L2 while the card would otherwise wait."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from glm_server.kernels.triton.runtime.dependent_launch import await_inputs, prefetch_to_l2
from glm_server.kernels.triton.runtime.launch import launch, target_of

_WORDS = 1 << 14


def prefetch(weights: Tensor) -> None:
    words = weights.nbytes // 16 * 4
    if target_of(weights.device).prefetches:
        launch(
            prefetch_kernel,
            (triton.cdiv(words, _WORDS),),
            weights,
            words,
            WORDS=_WORDS,
            num_warps=1,
        )


@triton.jit(do_not_specialize=["words"])
def prefetch_kernel(
    weights: tl.tensor, words: tl.tensor, WORDS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    first = tl.program_id(0) * WORDS
    prefetch_to_l2(weights.to(tl.pointer_type(tl.int32)) + first, tl.minimum(words - first, WORDS))
    await_inputs(OVERLAP)
