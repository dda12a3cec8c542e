"""The keys. They reach the HTTP server in a private file, so that no worker holds them."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

ACCESS_FILE_VARIABLE = "GLM_SERVER_ACCESS_FILE"


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def hand_over(self, private_folder: Path) -> dict[str, str]:
        """Returns the environment that leads the engine to it."""
        path = private_folder / "access.json"
        path.touch(0o600)
        path.write_text(json.dumps(asdict(self)))
        return {ACCESS_FILE_VARIABLE: str(path)}

    @classmethod
    def take_over(cls) -> Access:
        if ACCESS_FILE_VARIABLE not in os.environ:
            return cls()
        path = Path(os.environ.pop(ACCESS_FILE_VARIABLE))
        access = cls(**json.loads(path.read_text()))
        path.unlink()
        return access
