"""Rows of e4m3 values with one fp32 scale each."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.planning.geometry import FP8_MAX, FP8_MIN_PEAK


def to_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """[..., n] to uint8 [..., n] and fp32 [..., 1]."""
    values = values.float()
    scales = values.abs().amax(-1, keepdim=True).clamp(min=FP8_MIN_PEAK) * (1 / FP8_MAX)
    codes = (values / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float() * scales
