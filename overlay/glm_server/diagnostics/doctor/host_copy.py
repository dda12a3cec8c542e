"""Prints each card's rate of copying from pinned RAM, in GB/s."""

from __future__ import annotations

import json
import time

import torch


def rate_to(device: torch.device, size: int = 256 << 20, copies: int = 4) -> float:
    source = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty_like(source, device=device)
    for _ in range(2):  # an idle link takes a moment to return to full speed
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
    return copies * size / (time.perf_counter() - start) / 1e9


if __name__ == "__main__":
    print(json.dumps([rate_to(torch.device(n)) for n in range(torch.cuda.device_count())]))
