"""Turns off two kernels of sglang's, which have no flag. sglang then takes its plain fallback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def gather_with_nccl(_original: Callable[..., Any], *_: Any) -> None:
    """sglang would first set up memory that all cards map, which can crash without NVLink."""


def copy_with_torch(_original: Callable[..., bool], *_: Any) -> bool:
    """sglang's kernel for a step's inputs has more variants than a warm-up could compile."""
    return False
