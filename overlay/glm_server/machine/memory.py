"""The RAM that this process may use, which a container or a unit may limit."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Ram:
    total: int
    available: int
    is_limited: bool = False  # by a cgroup


def usable_ram(root: Path = Path("/")) -> Ram:
    machine = psutil.virtual_memory()
    limits = [(machine.total, machine.available), *_cgroup_limits(root)]
    total, available = map(min, zip(*limits, strict=True))
    return Ram(total, available, total < machine.total)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the free bytes of this cgroup and of each above it, in cgroup v1 or v2.

    The page cache counts as free, since the kernel reclaims it.
    """
    own = (root / "proc/self/cgroup").read_text()
    for controller, path in re.findall(r"(?m)^\d+:(memory|):/(.*)$", own):
        for group in Path(path), *Path(path).parents:
            folder = root / "sys/fs/cgroup" / controller / group
            with contextlib.suppress(OSError, ValueError):  # no limit is written as "max"
                limit = int(
                    (folder / f"memory.{'limit_in_bytes' if controller else 'max'}").read_text()
                )
                used = re.findall(
                    r"(?m)^(?:anon|total_rss|(?:total_)?shmem) (\d+)",
                    (folder / "memory.stat").read_text(),
                )
                yield limit, limit - sum(map(int, used))
