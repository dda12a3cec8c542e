"""Settings that come from environment variables: on/off switches, and the cache's folder."""

from __future__ import annotations

import os
from pathlib import Path

from glm_server.base.errors import Refusal

PREFETCH_VARIABLE = "GLM_SERVER_PREFETCH"
PREFILL_OVERLAP_VARIABLE = "GLM_SERVER_PREFILL_OVERLAP"
LAUNCH_OVERLAP_VARIABLE = "GLM_SERVER_LAUNCH_OVERLAP"


def is_on(variable: str, *, default: bool) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise Refusal(variable, f"is {value!r}", "set it to 1 or 0")
    return value == "1" if value else default


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glm-server"
