"""Runs a parsed program on the C++ executor. The structs mirror native/machine.h."""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np

from tests.simulator.build import ptx_library
from tests.simulator.ptx.parse import Unsupported, parse

_INSTR = np.dtype(
    [(name, "i8") for name in ("run", "kind", "guard", "negated", "count")]
    + [("offset", "i8", 2), ("slot", "i8", 16), ("executed", "i8"), ("hazards", "i8")]
)
_SPANS = "whole", "read", "written", "read_early", "written_early"
_REGION = np.dtype([(name, "u8", 2) for name in _SPANS] + [("writers", "u8")])


class _Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("code", "constants", "blocks", "regions")),
        *((f"{name}_count", ctypes.c_int64) for name in ("constant", "block", "region")),
        *((name, ctypes.c_int64) for name in ("slots", "warps", "shared_bytes", "seed")),
        *((name, ctypes.c_int64) for name in ("never_waited", "signalled_early", "failed_at")),
        ("error", ctypes.c_char * 256),
    ]


class Fault(Exception):
    """What would stop the kernel on a card, or corrupt memory."""


@dataclass(frozen=True)
class Outcome:
    code: np.ndarray  # for each instruction, how often it ran and its hazards
    regions: np.ndarray  # for each storage, what was touched
    never_waited: bool  # some block ended without griddepcontrol.wait
    signalled_early: bool


@functools.cache
def _executor():
    library = ctypes.CDLL(str(ptx_library()))
    library.decode.argtypes = ctypes.c_char_p, ctypes.c_void_p
    library.decode.restype = ctypes.c_bool
    return library


class Executable:
    def __init__(self, ptx):
        self.program = parse(ptx)
        self._code, unknown = np.zeros(len(self.program.code), _INSTR), set()
        for n, each in enumerate(self.program.code):
            row = self._code[n]
            row["guard"], row["negated"] = each.guard, each.negated
            row["count"] = len(each.operands)
            row["offset"][: len(each.offsets)] = each.offsets
            row["slot"][: len(each.operands)] = each.operands[:16]
            if not _executor().decode(each.opcode.encode(), self._code[n:].ctypes.data):
                unknown.add(each.opcode)
        if unknown:
            raise Unsupported(f"{self.program.name}: unknown instructions {sorted(unknown)}")

    def run(self, grid, warps, shared_bytes, arguments, storages, seed):
        """Runs the grid's blocks in a shuffled order. Only `storages` may be touched."""
        program, code = self.program, self._code.copy()
        if len(arguments) != len(program.parameters):
            raise Unsupported(f"{program.name}: {len(arguments)} for {program.parameters}")
        constants = np.array([0] * 5 + [*grid, *arguments, *program.constants], np.uint64)
        blocks = np.indices(grid, np.uint32).reshape(3, -1).T
        blocks = np.ascontiguousarray(np.random.default_rng(seed).permutation(blocks))
        regions = np.zeros(len(storages), _REGION)
        regions["whole"] = np.array(storages, np.uint64).reshape(-1, 2)
        shared_bytes += -(-program.static_shared // 16) * 16
        launch = _Launch(
            *(array.ctypes.data for array in (code, constants, blocks, regions)),
            *(len(constants), len(blocks), len(regions)),
            *(program.slots, warps, shared_bytes, seed),
        )
        _executor().run(ctypes.byref(launch))
        if launch.error:
            at = program.code[launch.failed_at]
            where = f"{program.name}, {at.source}, PTX line {at.line}, {at.opcode}"
            raise Fault(f"{where}: {launch.error.decode()}")
        return Outcome(code, regions, launch.never_waited > 0, launch.signalled_early > 0)
