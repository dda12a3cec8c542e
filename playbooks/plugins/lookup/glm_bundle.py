"""Packs this checkout for the server, and names it by its content."""

from __future__ import annotations

import hashlib
import io
import runpy
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.plugins.lookup import LookupBase

_ROOT = Path(__file__).resolve().parents[3]
_PACKAGE = _ROOT / "overlay/glm_server"
_ENVIRONMENT = ("requirements.lock", "patches/*.patch")
_RELEASE = (
    *_ENVIRONMENT,
    "pyproject.toml",
    "hatch_build.py",
    "README.md",
    "LICENSE",
    "overlay/**/*",
)


def _files(patterns: Iterable[str]) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in _ROOT.glob(pattern))
    wanted = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(_ROOT)): path.read_bytes() for path in wanted}


def _digest(files: dict[str, bytes]) -> str:
    hashes = (f"{name} {hashlib.sha256(data).hexdigest()}" for name, data in files.items())
    return hashlib.sha256("\n".join(hashes).encode()).hexdigest()[:12]


class LookupModule(LookupBase):
    def run(self, terms: Any, variables: Any = None, **_: Any) -> list[dict[str, str]]:
        files = _files(_RELEASE)
        # The build needs the README, but a change to it is not worth a reload.
        release = _digest(files | {"README.md": b""})
        if commit := runpy.run_path(str(_PACKAGE / "base/installation.py"))["commit"]():
            files["overlay/glm_server/COMMIT"] = commit.encode()  # not worth one either
        archive = (
            Path(constants.DEFAULT_LOCAL_TMP) / f"{release}-{variables['inventory_hostname']}.tar"
        )
        with tarfile.open(archive, "w") as tar:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        environment = _digest(_files(_ENVIRONMENT))
        return [{"archive": str(archive), "release": release, "environment": environment}]
