"""Where pulled models lie, and the record that pins each to a revision.

STORE/owner/repo/QUANT.json          {"version": 1, "revision": ..., "files": {path: digest}, ...}
STORE/owner/repo/REVISION/PATH       a verified file; PATH.part while it downloads
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from glm_server.base.environment import cache_folder
from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.hub.names import SAFETENSORS, HubName

_VERSION = 1


@dataclass(frozen=True)
class Record:
    repo: str
    quant: str
    revision: str
    files: dict[str, str]  # path: digest

    @property
    def folder(self) -> Path:
        return _repo_folder(self.repo) / self.revision

    @property
    def path(self) -> Path:
        return _record_path(self.repo, self.quant)

    @property
    def model_path(self) -> Path:
        return self.folder if self.quant == SAFETENSORS else self.folder / min(self.files)

    @property
    def is_complete(self) -> bool:
        return all((self.folder / path).is_file() for path in self.files)

    def save(self) -> None:
        path = self.path
        staged = path.with_suffix(".part")
        with staged.open("w") as file:
            json.dump({"version": _VERSION, **asdict(self)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)


def find_record(name: HubName) -> Record | None:
    return _read(_record_path(name.repo, name.quant or SAFETENSORS))


def records(repo: str = "*/*") -> list[Record]:
    """The store's records. It skips other JSON files, which other programs may keep there."""
    paths = sorted(store_folder().glob(f"{repo}/*.json"))
    return [it for it in map(_read, filter(_looks_like_a_record, paths)) if it]


def _looks_like_a_record(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return re.match(rb'{\s*"version": \d+,\s*"repo"', file.read(64)) is not None
    return False


def _read(path: Path) -> Record | None:
    try:
        stored = json.loads(path.read_text())
        if (version := stored.pop("version")) != _VERSION:
            raise Refusal(
                path, f"has version {version}, from a newer release", "upgrade glm-server"
            )
        return Record(**stored)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        remedy = "check its permissions, or delete it and pull again; verified files are kept"
        raise Refusal(path, f"cannot be read: {error}", remedy) from None


@contextlib.contextmanager
def locked(repo: str) -> Iterator[None]:
    with (_repo_folder(repo) / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = "another pull of this repository is running"
            raise TransientRefusal(repo, cause, "wait for it") from None
        yield


def store_folder() -> Path:
    return Path(os.environ.get("GLM_SERVER_MODELS") or cache_folder() / "models").absolute()


def _repo_folder(repo: str) -> Path:
    return store_folder() / repo


def _record_path(repo: str, quant: str) -> Path:
    return _repo_folder(repo) / f"{quote(quant.lower(), safe='')}.json"
