"""The NVIDIA driver's version: the one that is loaded, and the oldest that works.

The playbook loads this module by its path, so it may import only the standard library.
"""

from __future__ import annotations

import re
from pathlib import Path

OLDEST_DRIVER = "580.65.06"  # for CUDA 13.0
VERSION_FILE = "proc/driver/nvidia/version"


def kernel_version(root: Path) -> str | None:
    match = re.search(r"NVRM version:.*?\s(\d+(\.\d+)+)\s", text_of(root / VERSION_FILE) or "")
    return match[1] if match else None


def is_too_old(version: str) -> bool:
    found, oldest = ([*map(int, re.findall(r"\d+", text))] for text in (version, OLDEST_DRIVER))
    return found < oldest


def text_of(path: Path) -> str | None:
    """A file in /proc or /sys, which may be absent or closed to this user."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
