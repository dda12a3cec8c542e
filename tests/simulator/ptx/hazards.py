"""What a card would execute without complaint, with a result that depends on timing.

With programmatic dependent launch, what a kernel does before griddepcontrol.wait overlaps the
launch before it.
"""

import numpy as np

# The bits of native/machine.h.
_RACES = {
    1: "warps race on shared memory",
    2: "reads shared memory that nothing wrote",
    4: "touches shared memory that a cp.async is still filling",
    8: "warps race on global memory",
    16: "blocks race on global memory",
}
_BEFORE_WAIT = 32


class Hazard(Exception):
    pass


def races(program, outcome):
    for bit, text in _RACES.items():
        for n in np.flatnonzero(outcome.code["hazards"] & bit):
            yield f"{text}, at {program.code[n].source}"


def overlaps(outcome, arguments, unfinished):
    if outcome.never_waited:
        yield "some blocks never wait"
    if outcome.signalled_early:
        yield "signals before it waits"
    for argument, region in zip(arguments, outcome.regions, strict=True):
        if region["written_early"].any():  # the launch before may still use that memory
            yield f"writes `{argument}` before it waits"
        start, end = region["read_early"].tolist()
        for writer in unfinished:
            if any(start < last and first < end for first, last in writer.spans):
                yield f"reads `{argument}` before it waits for {writer.name}, which writes it"


def hoisted_accesses(program, outcome, lines_before_wait):
    """Those that follow the wait in the PTX, and that ptxas has moved above it."""
    if lines_before_wait:
        code = program.code
        wait = next((n for n, it in enumerate(code) if it.opcode == "griddepcontrol.wait"), None)
        ran_late = (outcome.code["executed"] > 0) & (outcome.code["hazards"] & _BEFORE_WAIT == 0)
        for n in np.flatnonzero(ran_late).tolist():
            if wait is not None and n > wait and code[n].line in lines_before_wait:
                yield f"ptxas moved a global access above the wait, at {code[n].source}"
