"""Notices a model's file being replaced between the reading of its header and of its weights."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from glm_server.base.errors import TransientRefusal

Stamp = tuple[int, int, int]


def stamp_of(file: str | int) -> Stamp | None:
    """The inode, size and modification time of a path or a descriptor. None if it is gone."""
    try:
        facts = os.fstat(file) if isinstance(file, int) else Path(file).stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def changed(file: str) -> TransientRefusal:
    return TransientRefusal(
        file, "it changed while loading", "start again, once it is written whole"
    )


class Stamps:
    def __init__(self, files: Iterable[str] = ()) -> None:
        self._stamps = {file: stamp_of(file) for file in files}

    def require_unchanged(self) -> None:
        for file, stamp in self._stamps.items():
            if stamp_of(file) != stamp:
                raise changed(file)
