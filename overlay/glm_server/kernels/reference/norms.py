"""RMS norms, with the residual sum before them."""

from __future__ import annotations

import torch
from torch import Tensor


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, projection: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    total = x if residual is None else x + residual
    normed = torch.rms_norm(total.float(), weight.shape, weight, eps).to(x.dtype)
    return normed, total, None if projection is None else normed.float() @ projection.T
