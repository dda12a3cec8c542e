"""Servers and commands on simulated cards. The tests themselves run under `just simulate`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import serving


@dataclass(frozen=True)
class Journal:
    """What the simulator saw."""

    path: Path

    def entries(self, event):
        """The process and the detail of each."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        rows = (line.split("\t", 2) for line in lines)
        return [(int(process), detail) for process, kind, detail in rows if kind == event]

    def details(self, event):
        return [detail for _, detail in self.entries(event)]


def cards(folder, count=1, kernels="reference", **more):
    """The variables for a simulation. Work is late, so that a missing wait gives wrong values."""
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "SIMCARD_COUNT": str(count),
        "SIMCARD_KERNELS": kernels,
        "SIMCARD_LATE": "1",
        "SIMCARD_FORK": "1",
        "SIMCARD_JOURNAL": str(folder / "journal"),
        "XDG_CACHE_HOME": str(folder / "cache"),
    } | more


@contextlib.contextmanager
def simulated_server(folder, *arguments, **variables):
    with serving(folder, *arguments, start_seconds=1800, **variables) as server:
        server.journal = journal = Journal(folder / "journal")
        at_ready = len(journal.entries("compile"))
        assert at_ready, "the journal records no compilation, so it would miss a late one"
        server.compiled_late = lambda: journal.details("compile")[at_ready:]
        yield server
