"""Finds API keys. No message here may show one."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from glm_server.api.key_file import ADMIN, MAKE_ONE, METRICS, UNNAMED, Key, parse, read_text
from glm_server.base.errors import Refusal

KEY_VARIABLE = "GLM_SERVER_API_KEY"


@dataclass(frozen=True)
class Source:
    keys: tuple[Key, ...]
    file: str | None = None  # if it can be read again, which a pipe cannot
    is_admins: bool = False

    def holding(self, text: str, place: object) -> Source:
        keys = parse(text, place)
        if self.is_admins:
            keys = [replace(it, name=it.name.replace(UNNAMED, ADMIN), role=ADMIN) for it in keys]
        return replace(self, keys=tuple(keys))


def find_source(file: Path | None, variable: str | None, credential: str) -> Source | None:
    """The file, else the environment variable, else the systemd credential."""
    # Removed either way, so that no worker inherits it.
    in_environment = os.environ.pop(variable, None) if variable else None
    empty = Source((), is_admins=credential == "admin-key")
    if file is None and in_environment is not None:
        if len(in_environment.split()) > 1:
            raise Refusal(variable, "the key is not one word", MAKE_ONE)
        return empty.holding(in_environment, variable)
    if file is None:
        folder = os.environ.get("CREDENTIALS_DIRECTORY")
        file = Path(folder or "") / credential
        if not folder or not file.exists():
            return None
    source = empty.holding(read_text(file, credential), file)
    lasts = (
        file.is_file()
        and not file.absolute().is_relative_to("/dev/fd")
        and file != Path("/dev/stdin")
    )
    return replace(source, file=str(file.absolute())) if lasts else source


def find_key(file: Path | None, variable: str | None, credential: str) -> str | None:
    """For a client. Of several, the first that may ask the model."""
    source = find_source(file, variable, credential)
    return next((it.secret for it in source.keys if it.role != METRICS), None) if source else None
