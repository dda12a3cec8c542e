"""Turns off two kernels of sglang's, which have no flag. sglang then takes its plain fallback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def gather_with_nccl(_original: Callable[..., Any], *_: Any) -> None:
    """Disables the multimem all-gather.

    It sets up memory that all cards map, which can crash without NVLink.
    """


def copy_with_torch(_original: Callable[..., bool], *_: Any) -> bool:
    """Disables the fused copy of a step's inputs.

    It has more variants than a warm-up could compile.
    """
    return False
