"""The key file: a key to a line, as `KEY`, `NAME KEY` or `NAME KEY ROLE`. No message shows one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from glm_server.api import key_rules
from glm_server.base.errors import Refusal

MAKE_ONE = "make one with `openssl rand -hex 24 > key`"
HEADER = "# glm-server keys, version 2"  # version 1 is one bare key
USER, METRICS, ADMIN = key_rules.ROLES
UNNAMED = "default"
_MOST_BYTES = 1 << 20
# A bare key of version 1 may start with #, and stays a key once `keys add` has named it.
_COMMENT = re.compile(rf"(?<!\S)(?<!^{UNNAMED} )#.*|\s#(\s.*)?$")
_VERSION = re.compile(r"(?m)^# glm-server keys, version (\d+)")


@dataclass(frozen=True)
class Key:
    name: str
    secret: str = field(repr=False)
    role: str = USER
    line: int = 0

    def __str__(self) -> str:
        return self.name

    def as_line(self) -> str:
        return f"{self.name} {self.secret}" + f" {self.role}" * (self.role != USER)


def read_text(file: Path, what: str) -> str:
    try:
        with file.open("rb") as source:
            data = source.read(_MOST_BYTES + 1)
    except OSError as error:
        # Not named: what was given as its path may be the key itself.
        remedy = "give the path of a file that holds the key, and that this user can read"
        raise Refusal(f"the {what} file", f"cannot be read: {error.strerror}", remedy) from None
    if len(data) > _MOST_BYTES:
        raise Refusal(file, "is past the limit of 1 MiB for a key file", "check the path")
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, errors="replace")


def parse(text: str, source: object) -> list[Key]:
    """Only a file with our header may hold no key, so that one cut short locks no one out."""
    if (version := _VERSION.search(text)) and version[1] != "2":
        raise Refusal(
            source, f"has version {version[1]}, from a newer release", "upgrade glm-server"
        )
    if key_rules.SECRET.fullmatch(only := text.strip()):  # even if it starts with #
        return [Key(UNNAMED, only, line=text[: text.index(only)].count("\n"))]
    keys: dict[str, Key] = {}
    unnamed, is_bare = 0, all(len(line.split()) < 2 for line in text.splitlines())
    for number, line in enumerate(text.splitlines()):
        if not (words := _COMMENT.sub("", line).split()):
            continue
        place = f"{source}, line {number + 1}"
        if len(words) == 1:
            if not is_bare and words[0].isalpha() and len(words[0]) < key_rules.LOOKS_LIKE_A_KEY:
                cause = "is one short word, which anyone could guess if it were a key"
                raise Refusal(place, cause, "write NAME KEY, or delete the line")
            unnamed += 1
            words.insert(0, UNNAMED if unnamed == 1 else f"{UNNAMED}-{unnamed}")
        key = _checked(words, place, number)
        if key.secret in keys:
            cause = f"repeats the key of line {keys[key.secret].line + 1}"
            raise Refusal(place, cause, "give each line a key of its own")
        keys[key.secret] = key
    if not keys and not version:
        raise Refusal(source, "the key is empty", MAKE_ONE)
    return list(keys.values())


def check_name(name: str, place: object) -> None:
    if not key_rules.NAME.fullmatch(name):
        cause = "the name is not up to 31 ASCII letters, digits, or any of . @ _ -"
        raise Refusal(place, cause, "write a short name first, and then the key")


def _checked(words: list[str], place: str, line: int) -> Key:
    name, secret, *rest = words
    check_name(name, place)
    if not key_rules.SECRET.fullmatch(secret):
        raise Refusal(place, "the key is not one word of up to 512 ASCII characters", MAKE_ONE)
    if key_rules.looks_swapped(name, secret):
        raise Refusal(
            place, "the name is longer than the key", "write the name first, and a long key"
        )
    role = " ".join(rest).lower() or USER
    if role not in key_rules.ROLES or key_rules.is_a_role(secret):
        cause = "is not KEY, NAME KEY or NAME KEY ROLE"
        raise Refusal(place, cause, f"write one key a line; a role is {METRICS} or {ADMIN}")
    return Key(name, secret, role, line)
