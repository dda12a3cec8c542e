"""A checkpoint's files, on disk or on the Hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.stamps import Stamp, stamp_of
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, MAX_HEADER_BYTES

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
CSF_CONTRACT = "build-contract.json"  # in CSF's older layout, which has no config.json at the top
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)
_LFS_POINTER, _LONGEST_POINTER = b"version https://git-lfs", 1024


def is_checkpoint(names: Iterable[str]) -> bool:
    """`names` are those of the files at a folder's top."""
    present = set(names)
    return bool(present & {INDEX, CSF_CONTRACT}) or any(
        it.endswith(".safetensors") for it in present
    )


@dataclass(frozen=True)
class Folder:
    name: str
    sizes: Mapping[str, int]  # of each file, by its path within the folder
    read: Callable[[str, int, int], bytes]  # takes a file's path, an offset and a count
    stamp: Callable[[str], Stamp | None] = lambda _: None

    def path_of(self, file: str) -> str:
        return f"{self.name}/{file}"

    def require(self, file: str) -> int:
        """Returns its size."""
        if file not in self.sizes:
            raise Refusal(self.path_of(file), "this file is missing", "finish the download")
        size = self.sizes[file]
        if size < _LONGEST_POINTER and self.read(file, 0, size).startswith(_LFS_POINTER):
            cause = "a Git LFS pointer, not the file itself"
            raise Refusal(self.path_of(file), cause, "run `git lfs pull`, or use `glm-server pull`")
        return size

    @contextmanager
    def parsing(self, file: str) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            cause = f"malformed ({type(error).__name__}: {str(error)[:80]})"
            raise Refusal(self.path_of(file), cause, DOWNLOAD_AGAIN) from None

    def text(self, file: str) -> str:
        if (size := self.require(file)) > MAX_HEADER_BYTES:
            raise Refusal(self.path_of(file), f"too large, at {size:,} bytes", DOWNLOAD_AGAIN)
        with self.parsing(file):
            return self.read(file, 0, size).decode("utf-8-sig")

    def json(self, file: str) -> dict[str, Any]:
        with self.parsing(file):
            return {**json.loads(self.text(file))}


def local_folder(path: Path) -> Folder:
    def read(name: str, offset: int, count: int) -> bytes:
        try:
            with (path / name).open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
            raise Refusal(path / name, cause, "check its permissions") from None

    files = filter(Path.is_file, [*path.glob("[!.]*"), *path.glob("[!.]*/*.safetensors")])
    sizes = {str(it.relative_to(path)): it.stat().st_size for it in files}
    return Folder(str(path.absolute()), sizes, read, lambda name: stamp_of(str(path / name)))
