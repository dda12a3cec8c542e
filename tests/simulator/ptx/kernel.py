"""A kernel that Triton compiled, launched on the executor."""

import functools
import itertools
import struct

from triton.runtime.errors import OutOfResources

from tests.simulator.cuda import timeline
from tests.simulator.cuda.launches import current_stream, enqueue, span_of
from tests.simulator.ptx import hazards, sass
from tests.simulator.ptx.engine import Executable

SHARED_BYTES, _SHARED_WITHOUT_OPT_IN = 101_376, 48 << 10
_seeds = itertools.count()


class PtxKernel:
    def __init__(self, compiled):
        self.name, self._compiled, self._metadata = compiled.name, compiled, compiled.metadata
        if self._metadata.shared > SHARED_BYTES:
            raise OutOfResources(self._metadata.shared, SHARED_BYTES, "shared memory")
        self._executable = Executable(compiled.asm["ptx"])

    def launch(self, grid, arguments):
        """Like a card, it keeps only the tensors' addresses."""
        self._check_shared_memory()
        values, storages = [], {}
        for (name, kind), value in zip(
            self._compiled.src.signature.items(), arguments, strict=True
        ):
            if kind.startswith("*"):
                storages.setdefault(span_of(value), name)
                values.append(value.data_ptr())
            elif kind == "fp32":
                values += struct.unpack("I", struct.pack("f", value))
            elif kind != "constexpr":
                values.append(value % 2**64)
        values += 0, 0  # pointers to scratch memory, which these kernels do not use
        enqueue(functools.partial(self._run, current_stream(), grid, values, storages), self.name)

    def _check_shared_memory(self):
        """Triton opts in to more by its own share alone, and misses what inline PTX declares."""
        dynamic, static = self._metadata.shared, self._executable.program.static_shared
        limit = SHARED_BYTES if dynamic > _SHARED_WITHOUT_OPT_IN else _SHARED_WITHOUT_OPT_IN
        if static + dynamic > limit:
            cause = f"{self.name} has {static} + {dynamic} bytes of shared memory, over {limit}"
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument ({cause})")

    def _run(self, stream, grid, values, storages):
        metadata, program = self._metadata, self._executable.program
        outcome = self._executable.run(
            grid, metadata.num_warps, metadata.shared, values, list(storages), next(_seeds)
        )
        found = [*hazards.races(program, outcome)]
        if metadata.launch_pdl:
            found += hazards.overlaps(outcome, storages.values(), timeline.unfinished(stream))
            found += hazards.hoisted_accesses(program, outcome, self._lines_before_wait)
        timeline.add(stream, timeline.Writer(self.name, outcome.regions["written"].tolist()))
        if found:
            raise hazards.Hazard(f"{self.name}: {'; '.join(dict.fromkeys(found))}")

    @functools.cached_property
    def _lines_before_wait(self):
        return sass.lines_before_wait(self._compiled.metadata_group[f"{self.name}.cubin"])
