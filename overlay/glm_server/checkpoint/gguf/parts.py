"""A GGUF that was cut into `NAME.gguf.partNofM`.

Unlike shards, parts have no headers of their own, and must be joined.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from glm_server.base.errors import Refusal

_PART = re.compile(r"(.+\.gguf)\.part(\d{1,3})of(\d{1,3})", re.I)


@dataclass(frozen=True)
class CutFile:
    whole: str
    parts: tuple[str, ...]

    def joining(self, folder: Path) -> str:
        parts = shlex.join(str(folder / part) for part in self.parts)
        return f"cat {parts} > {shlex.quote(str(folder / self.whole))}"


def cut_files(names: Iterable[str]) -> list[CutFile]:
    found: dict[str, CutFile] = {}
    for whole, number, count in (it.groups() for it in map(_PART.fullmatch, sorted(names)) if it):
        width = len(number) if number.startswith("0") else 1
        parts = tuple(f"{whole}.part{n:0{width}}of{count}" for n in range(1, int(count) + 1))
        found.setdefault(whole, CutFile(whole, parts))
    return list(found.values())


def refuse_parts(path: Path) -> None:
    """Refuses a model that is still in parts, with the command that joins them.

    `path` may name a part, the joined file, or a folder that holds parts and no GGUF.
    """
    folder = path if path.is_dir() else path.parent
    for file in cut_files(each.name for each in folder.glob("*.part*of*")):
        is_meant = path == folder or path.name in (file.whole, *file.parts)
        if not is_meant:
            continue
        cause = f"{file.whole} was cut into {len(file.parts)} parts, which must be joined"
        remedy = f"run: {file.joining(folder)}"
        if (folder / file.whole).exists():
            remedy = f"give {folder / file.whole}, which is there already"
        elif missing := [part for part in file.parts if not (folder / part).exists()]:
            remedy = f"download {', '.join(missing)}, then {remedy}"
        raise Refusal(path, cause, remedy)
