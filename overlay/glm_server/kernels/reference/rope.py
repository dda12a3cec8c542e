"""Rotary position embedding, in interleaved pairs."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.checkpoint.dimensions import ROPE


def rotate(values: Tensor, angles: Tensor) -> Tensor:
    """Turns the first 64 of the last axis. `angles` holds 32 cosines, then 32 sines."""
    cos, sin = angles.chunk(2, dim=-1)
    even, odd = values[..., 0:ROPE:2], values[..., 1:ROPE:2]
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return torch.cat([pairs.flatten(-2), values[..., ROPE:]], dim=-1)
