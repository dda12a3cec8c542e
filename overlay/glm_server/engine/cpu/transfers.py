"""Copies cache rows to and from the RAM cache with torch. sglang's own copy needs a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def copy_rows(
    *,
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].view(target.dtype).view(-1, *target.shape[1:])
