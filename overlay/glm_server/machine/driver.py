"""The NVIDIA driver's version, as /proc shows it."""

from __future__ import annotations

import re
from pathlib import Path

VERSION_FILE = "proc/driver/nvidia/version"


def kernel_version(root: Path) -> str | None:
    match = re.search(r"NVRM version:.*?\s(\d+(\.\d+)+)\s", text_of(root / VERSION_FILE) or "")
    return match[1] if match else None


def text_of(path: Path) -> str | None:
    """A file in /proc or /sys, which may be absent or closed to this user."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
