"""Reads the patch files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Hunk:
    patch: str
    file: str  # below site-packages
    original: str
    patched: str


def shipped_hunks() -> list[Hunk]:
    in_wheel = _PACKAGE / "_patches"
    folder = in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / "patches"
    return [hunk for path in sorted(folder.glob("*.patch")) for hunk in _hunks_of(path)]


def _hunks_of(path: Path) -> list[Hunk]:
    _, *sections = re.split(r"(?m)^--- a/.*\n\+\+\+ b/(.*)\n", path.read_text())
    return [
        Hunk(path.stem, file, _side(body, "-"), _side(body, "+"))
        for file, section in zip(sections[::2], sections[1::2], strict=True)
        for body in re.split(r"(?m)^@@.*\n", section)[1:]
    ]


def _side(body: str, sign: str) -> str:
    return "".join(line[1:] for line in body.splitlines(keepends=True) if line[0] in (" ", sign))
