"""Moves a few values for each request to the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def on_device(values: Sequence, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies through pinned memory, since a plain copy would wait for the running step."""
    staged = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)
