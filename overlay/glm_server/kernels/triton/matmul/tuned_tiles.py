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

import triton

from glm_server.base.errors import Refusal
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.runtime.launch import Target

Choices = dict[str, Tile | None]


@dataclass(frozen=True)
class Work:
    kind: str
    size: int  # tokens, or for experts routes; a power of two
    parts: Sequence[PackedMatrix]

    @property
    def key(self) -> str:
        shapes = (
            f"{part.quant.name} {part.stack}x{part.rows}x{part.columns}" for part in self.parts
        )
        return f"{self.kind} {self.size}: {', '.join(shapes)}"


Asked = list[tuple[Work, Tile | None]]
_trial: ContextVar[tuple[Mapping[str, Tile | None], Asked] | None] = ContextVar(
    "trial", default=None
)


def instead_of(tile: Tile | None, target: Target, work: Work) -> Tile | None:
    if trial := _trial.get():
        trial[1].append((work, tile))
        return trial[0].get(work.key, tile)
    kept = _read().get(_section(target))
    return kept.get(work.key, tile) if kept else tile


@contextmanager
def trying(choices: Mapping[str, Tile | None]) -> Iterator[Asked]:
    """Use `choices` in place of the file's, and list each work asked about with its usual tile."""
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
        name: {key: tile and _unusual(tile) for key, tile in section.items()}
        for name, section in sections.items()
    }
    file = location()
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(plain, indent=1) + "\n")
    return partial.replace(file)


def _unusual(tile: Tile) -> dict[str, object]:
    """Defaults are left out, so that after a rollback an older release meets few new names."""
    return {
        it.name: value for it in fields(tile) if (value := getattr(tile, it.name)) != it.default
    }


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
            name: {key: tile and Tile(**tile) for key, tile in section.items()}
            for name, section in json.loads(file.read_text()).items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        remedy = "delete it, or write it again with `glm-server bench kernels --tune`"
        raise Refusal(file, f"not a table of tiles ({error})", remedy) from error
