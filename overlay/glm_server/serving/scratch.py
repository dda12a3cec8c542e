"""A server's temporary files, which go when it ends."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glm_server.base.errors import TransientRefusal
from glm_server.planning.sizes import format_bytes

SHARED_MEMORY_VARIABLE = "GLM_SERVER_SHARED_MEMORY"
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_BYTES = 1 << 20


@contextmanager
def scratch_folder() -> Iterator[Path]:
    if cause := lack_of_space():
        raise TransientRefusal("temporary files", cause, "free some space there")
    with tempfile.TemporaryDirectory(prefix="glm-server-") as name:
        shared = _shared_folder(Path(name))
        shared.mkdir(0o700)
        try:
            # A Unix socket's path may have only 107 bytes, and TMPDIR can be longer than that.
            (short_link := shared / shared.name).symlink_to(name)
            yield short_link
        finally:
            shutil.rmtree(shared, ignore_errors=True)
            for segment in _SHARED_MEMORY.glob(f"*{shared.name}-*"):
                segment.unlink(missing_ok=True)


def scratch_environment(folder: Path) -> dict[str, str]:
    shared = str(_shared_folder(folder))
    # Metrics go to shared memory: they are memory-mapped files, so on a full disk the server would
    # die of SIGBUS.
    return {
        "TMPDIR": str(folder),
        "PROMETHEUS_MULTIPROC_DIR": shared,
        SHARED_MEMORY_VARIABLE: shared,
    }


def lack_of_space() -> str | None:
    for place in tempfile.gettempdir(), _SHARED_MEMORY:
        if (free := shutil.disk_usage(place).free) < _LEAST_BYTES:
            return f"{place} is full: it has {format_bytes(free)} free"
    return None


def _shared_folder(folder: Path) -> Path:
    return _SHARED_MEMORY / folder.name
