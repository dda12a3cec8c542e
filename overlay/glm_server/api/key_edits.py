"""Changes a key file in one step, and keeps its comments, owner and mode."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glm_server.api.key_file import HEADER, Key, check_name, parse, read_text
from glm_server.base.errors import Refusal
from glm_server.base.locks import locked_folder
from glm_server.base.status import say

_PLAYBOOKS_OWN_KEY = Path("/etc/glm-server/api-key")
_PLAYBOOKS_MARK = "# Written by the playbook"


def add_key(file: Path, name: str, role: str) -> Key:
    check_name(name, "NAME")
    key = Key(name, secrets.token_hex(24), role)
    with _editing(file) as (lines, keys):
        if any(it.name == name for it in keys):
            raise Refusal(name, "has a key already", "revoke it first, or choose another name")
        lines.append(key.as_line())
    return key


def revoke_key(file: Path, name: str) -> None:
    with _editing(file) as (lines, keys):
        if not (own := [key for key in keys if key.name == name]):
            # Not repeated, since it may be the key itself.
            remedy = f"give one of these: {', '.join(key.name for key in keys) or 'none is left'}"
            raise Refusal("NAME", "no key has that name", remedy)
        for key in reversed(own):
            del lines[key.line]


@contextmanager
def _editing(given: Path) -> Iterator[tuple[list[str], list[Key]]]:
    if (file := given.resolve()) == _PLAYBOOKS_OWN_KEY:
        remedy = "put named keys into the inventory's glm_server_keys, and run the playbook"
        raise Refusal(file, "must hold the one key that the playbook uses", remedy)
    try:
        with locked_folder(file.parent):
            text = read_text(file, "api-key") if file.exists() else ""
            keys, lines = parse(text, file) if text.strip() else [], text.splitlines()
            for key in keys:  # an unnamed key's name would shift with the lines
                if lines[key.line].split()[0] != key.name:
                    lines[key.line] = f"{key.name} {lines[key.line].strip()}"
            yield lines, keys
            _replace(file, "\n".join([*[HEADER] * (HEADER not in text), *lines, ""]))
    except OSError as error:
        remedy = "check its folder, and run this as the file's owner"
        raise Refusal("the api-key file", f"cannot be written: {error.strerror}", remedy) from None
    if _PLAYBOOKS_MARK in text:
        say("The playbook's next run rewrites this file, so change glm_server_keys too.")


def _replace(file: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        (staged := Path(folder, "keys")).touch(0o600)
        with staged.open("w", encoding="utf-8") as output:
            print(text, end="", file=output, flush=True)
            os.fsync(output.fileno())
        if file.exists():
            shutil.copymode(file, staged)
            os.chown(staged, file.stat().st_uid, file.stat().st_gid)
        staged.replace(file)
