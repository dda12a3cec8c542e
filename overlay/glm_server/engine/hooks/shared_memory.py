"""Names the engine's files in /dev/shm so that the supervisor can remove them."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from glm_server.serving.scratch import SHARED_MEMORY_VARIABLE


def file_path(original: Callable[[str], str], name: str) -> str:
    path = Path(original(name))
    return str(Path(os.environ.get(SHARED_MEMORY_VARIABLE, path.parent), path.name))


def segment_name(original: Callable[[str], str], kind: str) -> str:
    folder = os.environ.get(SHARED_MEMORY_VARIABLE)
    return f"{Path(folder).name}-{original(kind)}" if folder else original(kind)
