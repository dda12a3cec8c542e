"""The folder that `--out` names."""

from __future__ import annotations

import tempfile
from pathlib import Path

from glm_server.base.errors import Refusal


def make_folder(out: Path) -> None:
    """Called before the timings, so that a bad path does not waste them."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise Refusal(out, f"cannot be written: {error.strerror}", "choose another --out") from None
