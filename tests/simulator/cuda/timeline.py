"""Which launches may still be running when the next one on their stream starts early."""

from dataclasses import dataclass

from tests.simulator.cuda.library import native


@dataclass(frozen=True)
class Writer:
    name: str
    spans: list[tuple[int, int]]  # of addresses


_last = {}  # by stream: the count of fences then, and its writers


def unfinished(stream):
    """No launch overlaps one before a copy, a collective or a wait."""
    fences, writers = _last.get(stream, (None, []))
    return writers if fences == native.simcard_fences() else []


def add(stream, writer, *, lets_through=False):
    """A launch that signals before it has waited `lets_through` its own predecessors."""
    earlier = unfinished(stream) if lets_through else []
    _last[stream] = native.simcard_fences(), [*earlier, writer]
