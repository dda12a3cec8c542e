"""The bind mounts that show a guest some of the host's folders, at the same paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Mount:
    source: str  # with no symlink in it, which Proxmox would refuse
    target: str
    mode: str  # ro or rw
    has_children: bool


def mounted_paths() -> list[str]:
    places = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), it) for it in places]


def mounts_for(folders: Mapping[str, str], mounted: Iterable[str]) -> list[Mount]:
    """Outer ones first. A bind leaves out what is mounted below it, such as ZFS datasets."""
    points = {Path(it) for it in mounted if "/.zfs/" not in it}
    found: dict[Path, Mount] = {}
    for folder in map(Path, sorted(folders)):
        source, target = folder.resolve(), folder
        if folder.is_symlink() and str(folder.parent) in folders:  # the guest sees that link too
            target = Path(os.path.normpath(folder.parent / folder.readlink()))
        for place in {source, *(it for it in points if it.is_relative_to(source))}:
            inside = target / place.relative_to(source)
            has_children = any(place in it.parents for it in points)
            found[inside] = Mount(str(place), str(inside), folders[str(folder)], has_children)
    return [found[target] for target in sorted(found)]
