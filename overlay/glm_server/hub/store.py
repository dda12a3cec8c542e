"""Where pulled models lie, and the record that pins each to a revision.

STORE/owner/repo/QUANT.json          {"version": 1, "revision": ..., "files": {path: digest}, ...}
STORE/owner/repo/REVISION/PATH       a verified file; PATH.part while it downloads
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from glm_server.base.environment import cache_folder
from glm_server.base.errors import Refusal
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
    def model_path(self) -> Path:
        return self.folder if self.quant == SAFETENSORS else self.folder / min(self.files)

    @property
    def is_complete(self) -> bool:
        return all((self.folder / path).is_file() for path in self.files)

    def save(self) -> None:
        path = _record_path(self.repo, self.quant)
        staged = path.with_suffix(".part")
        with staged.open("w") as file:
            json.dump({"version": _VERSION, **asdict(self)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)


def find_record(name: HubName) -> Record | None:
    path = _record_path(name.repo, name.quant or SAFETENSORS)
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


def _repo_folder(repo: str) -> Path:
    return Path(os.environ.get("GLM_SERVER_MODELS") or cache_folder() / "models").absolute() / repo


def _record_path(repo: str, quant: str) -> Path:
    return _repo_folder(repo) / f"{quote(quant.lower(), safe='')}.json"
