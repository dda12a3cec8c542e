"""The GPU architectures that the kernels compile for. Imports nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    card: str  # a typical one
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most for one block


ARCHITECTURES = {
    "sm_80": Architecture("A100", 80, 108, 166_912),
    "sm_86": Architecture("RTX A6000", 86, 84, 101_376),
    "sm_89": Architecture("RTX 6000 Ada", 89, 142, 101_376),
    "sm_90": Architecture("H100", 90, 132, 232_448),
    "sm_100": Architecture("B200", 100, 148, 232_448),
    "sm_120": Architecture("RTX PRO 6000", 120, 188, 101_376),
}
