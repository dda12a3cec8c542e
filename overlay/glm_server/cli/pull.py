"""`glm-server pull`."""

from __future__ import annotations

import sys
import threading
import time
from pathlib import Path

from glm_server.base.status import notify_systemd
from glm_server.checkpoint.local import servable
from glm_server.cli import options
from glm_server.hub.source import Local, Remote, locate
from glm_server.planning.sizes import format_bytes


def pull(model: options.Model) -> None:
    """Download MODEL, resuming and verifying it, and print its path.

    It stays at the revision of its first pull; owner/repo:QUANT@main takes the newest.
    """
    source = locate(model)
    servable(source.read_headers())
    print(source.path if isinstance(source, Local) else pull_remote(source))


def pull_remote(source: Remote) -> Path:
    from glm_server.hub.download import download

    repository, quant = source.repository, source.quant
    files = repository.files_of(quant)
    progress = _Progress(sum(file.size for file in files))
    name = f"{repository.id}:{quant}@{repository.revision}"
    print(f"Pulling {name} ({len(files)} files)", file=sys.stderr)
    return download(repository, quant, progress.advance).model_path


class _Progress:
    """A progress line: updated in place on a terminal, and printed twice a minute to a log."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._lock = total, 0, threading.Lock()
        self._interval = 1 if sys.stderr.isatty() else 30
        self._last = time.monotonic(), 0

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            now, (then, done_then) = time.monotonic(), self._last
            is_last = self._done == self._total
            if now - then < self._interval and not is_last:
                return
            self._last, rate = (now, self._done), (self._done - done_then) / (now - then)
            minutes = (self._total - self._done) / max(rate, 1) / 60
            line = (
                f"Downloading: {100 * self._done // self._total}% of {format_bytes(self._total)}, "
                f"{format_bytes(rate)}/s, {minutes:.0f} min left"
            )
            end = "\x1b[K\r" if sys.stderr.isatty() and not is_last else "\n"
            print(line, end=end, file=sys.stderr, flush=True)
            notify_systemd(STATUS=line, EXTEND_TIMEOUT_USEC=600_000_000)
