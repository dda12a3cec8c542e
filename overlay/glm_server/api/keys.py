"""Finds API keys. No message here may show one."""

from __future__ import annotations

import os
import re
from pathlib import Path

from glm_server.base.errors import Refusal

KEY_VARIABLE = "GLM_SERVER_API_KEY"
MAKE_ONE = "make one with `openssl rand -hex 24 > key`"


def find_key(file: Path | None, variable: str | None, credential: str) -> str | None:
    """From the file, else the environment variable, else the systemd credential."""
    # Removed either way, so that no worker inherits it.
    in_environment = os.environ.pop(variable, None) if variable else None
    if file is None and in_environment is not None:
        return _checked(in_environment, variable)
    if file is None:
        folder = os.environ.get("CREDENTIALS_DIRECTORY")
        file = Path(folder or "") / credential
        if not folder or not file.exists():
            return None
    try:
        with file.open("rb") as source:
            data = source.read(4096)
    except OSError as error:
        # Not named: what was given as its path may be the key itself.
        remedy = "give the path of a file that holds the key, and that this user can read"
        raise Refusal(
            f"the {credential} file", f"cannot be read: {error.strerror}", remedy
        ) from None
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return _checked(data.decode(encoding, errors="replace"), file)


def _checked(text: str, source: object) -> str:
    if not re.fullmatch(r"[!-~]{1,512}", key := text.strip()):
        cause = "is not one word of up to 512 ASCII characters" if key else "is empty"
        raise Refusal(source, f"the key {cause}", MAKE_ONE)
    return key
