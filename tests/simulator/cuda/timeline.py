"""Which launch may still be running when the next one on their stream starts early."""

from dataclasses import dataclass

from tests.simulator.cuda.library import native


@dataclass(frozen=True)
class Writer:
    name: str
    spans: list[tuple[int, int]]  # of addresses


_last = {}  # by stream: the count of fences then, and its last writer


def unfinished(stream):
    """No launch overlaps one before a copy, a collective or a wait."""
    fences, writer = _last.get(stream, (None, None))
    return [writer] if fences == native.simcard_fences() else []


def add(stream, writer):
    _last[stream] = native.simcard_fences(), writer
