"""Writes to a file whose reader may stall, such as a pipe or a paused terminal."""

from __future__ import annotations

import contextlib
import os
import threading

_MOST_WAITING_BYTES = 4 << 20


class NonBlockingWriter:
    """`write` never blocks. Output that overflows the buffer is dropped, and a line says so."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._waiting, self._dropped = descriptor, bytearray(), 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_loop, daemon=True).start()

    def write(self, text: str) -> int:
        self.write_bytes(text.encode(errors="replace"))
        return len(text)

    def write_bytes(self, data: bytes) -> None:
        with self._changed:
            if self._dropped or len(self._waiting) + len(data) > _MOST_WAITING_BYTES:
                self._dropped += len(data)
            else:
                self._waiting += data
            self._changed.notify_all()

    def flush(self) -> None:
        """Does nothing: rich expects this method, and a thread is already writing the buffer."""

    def finish(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._dropped, seconds)

    def _write_loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._dropped)
                if not self._waiting:
                    note = f"\nglm-server: the log was not read; {self._dropped:,} bytes are lost\n"
                    self._waiting, self._dropped = bytearray(note.encode()), 0
                data = bytes(self._waiting[:65536])
            written = len(data)
            with contextlib.suppress(OSError):  # the terminal may be gone
                written = os.write(self._descriptor, data)
            with self._changed:
                del self._waiting[:written]
                self._changed.notify_all()
