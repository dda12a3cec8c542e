"""What sglang's second cache tier needs to run on a CPU: plain memory, and a torch copy."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def _copy_rows(
    *,
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].view(-1, *target.shape[1:])


def install() -> None:
    from sglang.srt.mem_cache.pool_host import common, dsa, mla

    common._cuda_host_register = lambda *_: None
    mla.transfer_kv_direct = dsa.transfer_kv_direct = _copy_rows
