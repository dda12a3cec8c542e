"""What the store holds, and removing some of it. Only files that a pull made are ever removed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from glm_server.base.errors import Refusal
from glm_server.hub.names import CHECKPOINT_SUFFIXES
from glm_server.hub.store import locked, records, store_folder

_REVISION = "[0-9a-f]" * 40
_PULLED = (".gguf", *CHECKPOINT_SUFFIXES, ".part")


@dataclass(frozen=True)
class StoredModel:
    name: str
    repo: str
    revision: str
    # A leftover belongs to a revision that no record pins.
    state: Literal["whole", "partial", "leftover"]
    files: Sequence[Path]
    record: Path | None = None

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def is_read_by(self, command_line: str) -> bool:
        """Whether the command line names this GGUF's first shard, or this checkpoint's folder."""
        folders = {file.parent for file in self.files if file.suffix == ".safetensors"}
        paths = {it for path in (*self.files, *folders) for it in (path, path.resolve())}
        return any(f"{path}{end}" in f"{command_line} " for path in paths for end in " '\n")


def contents() -> list[StoredModel]:
    pinned = list(_pinned())
    return [*pinned, *_leftovers({file for each in pinned for file in each.files})]


def remove(stored: StoredModel) -> None:
    try:
        with locked(stored.repo):
            for file in stored.files:
                file.unlink()
                with contextlib.suppress(OSError):  # stops at the first folder that is not empty
                    for folder in file.parents[: len(file.relative_to(store_folder()).parts) - 3]:
                        folder.rmdir()
            if stored.record:  # last, so that an interrupted removal is still listed
                stored.record.unlink()
    except OSError as error:
        remedy = "run this as the user that pulled it"
        raise Refusal(stored.name, f"cannot be removed: {error.strerror}", remedy) from None


def _pinned() -> Iterator[StoredModel]:
    for record in records():
        paths = (record.folder / f"{path}{end}" for path in record.files for end in ("", ".part"))
        yield StoredModel(
            f"{record.repo}:{record.quant}",
            record.repo,
            record.revision,
            "whole" if record.is_complete else "partial",
            [path for path in paths if path.is_file()],
            record.path,
        )


def _leftovers(pinned: set[Path]) -> Iterator[StoredModel]:
    for folder in sorted(store_folder().glob(f"*/*/{_REVISION}/")):
        repo = str(folder.parent.relative_to(store_folder()))
        files = (path for path in folder.rglob("*") if path.suffix.lower() in _PULLED)
        if left := [path for path in files if path.is_file() and path not in pinned]:
            yield StoredModel(f"{repo}@{folder.name[:12]}", repo, folder.name, "leftover", left)
