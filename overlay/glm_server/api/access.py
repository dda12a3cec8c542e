"""Who holds which key. They reach the HTTP server in a private file, so that no worker has them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from glm_server.api.key_file import ADMIN, MAKE_ONE, UNNAMED, USER, Key, read_text
from glm_server.api.keys import Source
from glm_server.base.errors import Refusal

ACCESS_FILE_VARIABLE = "GLM_SERVER_ACCESS_FILE"
ANONYMOUS = Key("anonymous", "")
PROBE_NAME = "supervisor"
_log = logging.getLogger(__name__)


class Access:
    def __init__(self, sources: Sequence[Source] = (), probe: str | None = None) -> None:
        # The supervisor's own, so that no revocation can make a working server look frozen.
        self.probe = Key(PROBE_NAME, probe or secrets.token_hex(24), USER)
        self.needs_key = any(not source.is_admins for source in sources)
        self._seen: dict[int, tuple[str | None, bool]] = {}
        self._take(list(sources))

    def holder_of(self, offered: Iterable[str]) -> Key | None:
        """The most powerful. Only digests are compared, so timing tells nothing of a key."""
        found = [key for it in offered if (key := self._keys.get(_digest(it)))]
        fallback = None if self.needs_key else ANONYMOUS
        return max(found, key=lambda key: key.role == ADMIN, default=fallback)

    def reload(self) -> None:
        """A file counts once it has read the same twice, so never halfway through a save."""
        for number, source in enumerate(self._sources):
            if source.file is None:
                continue
            text, failure = None, None
            try:
                text = read_text(Path(source.file), "key")
            except Refusal as refusal:
                failure = Refusal(source.file, refusal.cause, "restore it")
            last, is_done = self._seen.get(number, (None, False))
            self._seen[number] = text, text == last
            if text == last and not is_done:
                self._replace(number, text or "", failure)

    def _replace(self, number: int, text: str, failure: Refusal | None) -> None:
        sources, old = list(self._sources), self._sources[number]
        try:
            if failure:
                raise failure
            sources[number] = old.holding(text, old.file)
            _refuse_slips(old, sources[number])
            self._take(sources)
        except Refusal as refusal:
            _log.warning("The old keys stay: %s: %s", refusal.subject, refusal.cause)
            return
        if sources[number] != old:
            _log.info("Read %d keys from %s", len(sources[number].keys), old.file)

    def _take(self, sources: list[Source]) -> None:
        keys = {_digest(self.probe.secret): self.probe}
        for source in sources:
            for key in source.keys:
                if keys.setdefault(_digest(key.secret), key).role != key.role:
                    subject = "--admin-key-file" if source.is_admins else f"the key of {key.name}"
                    raise Refusal(subject, "holds the ordinary key", MAKE_ONE)
        self._sources, self._keys = sources, keys

    def hand_over(self, private_folder: Path) -> dict[str, str]:
        """Returns the environment that leads the engine to it."""
        path = private_folder / "access.json"
        path.touch(0o600)
        path.write_text(json.dumps([self.probe.secret, *map(asdict, self._sources)]))
        return {ACCESS_FILE_VARIABLE: str(path)}

    @classmethod
    def take_over(cls) -> Access:
        if ACCESS_FILE_VARIABLE not in os.environ:
            return cls()
        path = Path(os.environ.pop(ACCESS_FILE_VARIABLE))
        probe, *stored = json.loads(path.read_text())
        path.unlink()
        sources = [
            Source(**it | {"keys": tuple(Key(**key) for key in it["keys"])}) for it in stored
        ]
        return cls(sources, probe)


def _refuse_slips(old: Source, new: Source) -> None:
    """A name that has lost its key, or a comment, would be a key that anyone can guess."""
    names, known = {key.name for key in old.keys}, {key.secret for key in old.keys}
    for key in (key for key in new.keys if key.secret not in known):
        if key.secret in names or (key.name == UNNAMED and key.secret.startswith("#")):
            cause = "has a name or a comment where its key should be"
            raise Refusal(f"{new.file}, line {key.line + 1}", cause, "write NAME KEY")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode()).digest()
