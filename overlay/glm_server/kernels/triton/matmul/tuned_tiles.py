"""Tiles that `bench kernels --tune` measured to be faster on this machine than the table's."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import triton

from glm_server.base.errors import Refusal
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.runtime.launch import Target

Choices = dict[str, Tile | None]
_NAMES_IN_FILE = {"split_k": "shares"}  # where they differ from the fields of `Tile`


@dataclass(frozen=True)
class Matmul:
    kind: str
    size: int  # tokens, or for experts routes; a power of two
    parts: Sequence[PackedMatrix]

    @property
    def key(self) -> str:
        shapes = (
            f"{part.quant.name} {part.stack}x{part.rows}x{part.columns}" for part in self.parts
        )
        return f"{self.kind} {self.size}: {', '.join(shapes)}"


Asked = list[tuple[Matmul, Tile | None]]
_trial: ContextVar[tuple[Mapping[str, Tile | None], Asked] | None] = ContextVar(
    "trial", default=None
)


def tuned_or(tile: Tile | None, target: Target, matmul: Matmul) -> Tile | None:
    if trial := _trial.get():
        trial[1].append((matmul, tile))
        return trial[0].get(matmul.key, tile)
    kept = _read().get(_section(target))
    return kept.get(matmul.key, tile) if kept else tile


@contextmanager
def trying(choices: Mapping[str, Tile | None]) -> Iterator[Asked]:
    """Use `choices` in place of the file's, and list each matmul with its default tile."""
    asked: Asked = []
    token = _trial.set((choices, asked))
    try:
        yield asked
    finally:
        _trial.reset(token)


def keep(target: Target, choices: Choices) -> Path:
    sections = _read()
    sections.setdefault(_section(target), {}).update(choices)
    plain = {
        name: {key: tile and _to_json(tile) for key, tile in section.items()}
        for name, section in sections.items()
    }
    file = location()
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(plain, indent=1) + "\n")
    return partial.replace(file)


def _to_json(tile: Tile) -> dict[str, object]:
    """Defaults are left out, so that after a rollback an older release meets few new names."""
    values = ((it, getattr(tile, it.name)) for it in fields(tile))
    return {
        _NAMES_IN_FILE.get(it.name, it.name): value for it, value in values if value != it.default
    }


def _from_json(stored: dict[str, Any]) -> Tile:
    field_names = {in_file: name for name, in_file in _NAMES_IN_FILE.items()}
    return Tile(**{field_names.get(name, name): value for name, value in stored.items()})


def location() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(os.environ.get("GLM_SERVER_TILES") or config / "glm-server" / "tiles.json")


def _section(target: Target) -> str:
    """Timings hold for one card and one compiler."""
    return f"{target.name}, Triton {triton.__version__}"


@functools.cache
def _read() -> dict[str, Choices]:
    file = location()
    try:
        return {
            name: {key: tile and _from_json(tile) for key, tile in section.items()}
            for name, section in json.loads(file.read_text()).items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        remedy = "delete it, or write it again with `glm-server bench kernels --tune`"
        raise Refusal(file, f"not a table of tiles ({error})", remedy) from error
