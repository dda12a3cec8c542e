"""What the user sees of a server: the phases of its start, and from then on the engine's log."""

from __future__ import annotations

import os
import re
from typing import IO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from glm_server.serving.non_blocking_writer import NonBlockingWriter

STDOUT, STDERR = 1, 2
_MOST_HELD_BYTES = 2 << 20


class Display:
    def __init__(self, *, verbose: bool) -> None:
        self._writers = {
            descriptor: NonBlockingWriter(descriptor) for descriptor in (STDOUT, STDERR)
        }
        self._held: bytearray | None = None if verbose else bytearray()
        self._shown: set[object] = set()
        self._bar: Progress | None = None
        if os.isatty(STDERR) and not verbose:
            console = Console(file=cast(IO[str], self._writers[STDERR]), force_terminal=True)
            columns = (
                BarColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(
                *columns,
                console=console,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("", total=None)
            self._bar.start()

    def say(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(f"glm-server: {text}", highlight=False)
        else:
            self._writers[STDERR].write(f"glm-server: {text}\n")

    def phase(self, text: str) -> None:
        """A bar on a terminal. Elsewhere a line for each phase, and for each tenth of one."""
        name = text.rpartition(": ")[0] or text
        percent = int(match[1]) if (match := re.search(r"(\d+)%", text)) else None
        if self._bar:
            if self._is_new(name):
                self._bar.remove_task(self._task)
                self._task = self._bar.add_task(text, total=None if percent is None else 100)
            self._bar.update(self._task, description=text, completed=percent or 0)
        elif self._is_new((name, percent and percent // 10)):
            self.say(text)

    def notice(self, text: str) -> None:
        """Shows a line although the log is held back. Every rank may send it, so it shows once."""
        if self._held is not None and self._is_new(text):
            self.say(text)

    def _is_new(self, subject: object) -> bool:
        is_new = subject not in self._shown
        self._shown.add(subject)
        return is_new

    def log(self, descriptor: int, data: bytes) -> None:
        if self._held is None:
            self._writers[descriptor].write_bytes(data)
        else:
            self._held += data
            del self._held[:-_MOST_HELD_BYTES]

    def ready(self, serving: str, example: str | None) -> None:
        self._end_the_start()
        if example:
            self._writers[STDERR].finish(1)  # so that this comes last
            self._writers[STDOUT].write(f"{serving}. Try:\n  {example}\n")
        else:
            self.say(serving)

    def refused(self, refusal: str | None) -> None:
        """Shows why the engine refused to start.

        With no `refusal`, sglang's argument parser failed. Its 500 lines of usage are left out.
        """
        held = self._end_the_start()
        if refusal and held is not None:
            self.say(refusal)
        elif held:
            self._writers[STDERR].write_bytes(re.sub(rb"(?s).*\n(?=\S+: error: )", b"", held))

    def failed(self, cause: str) -> None:
        self._writers[STDERR].write_bytes(self._end_the_start() or b"")
        self.say(cause)

    def close(self) -> None:
        self._end_the_start()
        for writer in self._writers.values():
            writer.finish(2)

    def _end_the_start(self) -> bytes | None:
        """Returns the log that was held back, if one was."""
        if self._bar:
            self._bar.stop()
        held, self._held, self._bar = self._held, None, None
        return None if held is None else bytes(held)
