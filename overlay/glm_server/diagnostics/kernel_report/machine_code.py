"""What a compiled kernel's disassembly says about it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton

from glm_server.kernels.triton.runtime.precompile import Variant

_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z][^;]*);", re.MULTILINE)
_TENSOR_CORE = re.compile(r"[HIQ]G?MMA")
_LOAD, _WIDE_LOAD = re.compile("LDG"), re.compile(r"LDG(STS)?\S*\.128")
_WEIGHTS_PER_THREAD_AND_MMA = 8


@dataclass(frozen=True)
class KernelReport:
    name: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    tensor_core_ops: int
    wide_loads: int  # of 128 bits, from global memory
    instructions_per_weight: float | None  # in a matmul's main loop
    early_loads: int  # before it waits for the launch that precedes it


def report(variant: Variant) -> KernelReport:
    compiled = variant.compile()
    listing = disassemble(compiled)
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", listing))
    code = [text.strip() for text in _INSTRUCTION.findall(listing)]
    tokens = variant.tile_tokens
    return KernelReport(
        name=variant.name,
        shared_bytes=compiled.metadata.shared,
        registers=int(usage["REG"]),
        spill_bytes=int(usage["STACK"]),
        tensor_core_ops=_count(_TENSOR_CORE, code),
        wide_loads=_count(_WIDE_LOAD, code),
        instructions_per_weight=_per_weight(main_loop(listing), tokens) if tokens else None,
        early_loads=_count(_LOAD, code[: code.index("ACQBULK")]) if "ACQBULK" in code else 0,
    )


def disassemble(compiled: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        nvidia = triton.knobs.nvidia
        commands = (nvidia.cuobjdump.path, "-res-usage"), (nvidia.nvdisasm.path, "-c", "-ndf")
        return "".join(
            subprocess.run([*line, file.name], capture_output=True, text=True, check=True).stdout
            for line in commands
        )


def main_loop(listing: str) -> list[str]:
    """The loop with the most tensor-core work; all the code if there is none, as when unrolled."""
    loops = []
    for jump in re.finditer(r"BRA\S* .*`\((\.L_x_\d+)\).*", listing):
        loop = _INSTRUCTION.findall(listing[listing.find(f"\n{jump[1]}:") : jump.end()])
        if _count(_TENSOR_CORE, loop):
            loops.append(loop)
    everything = [text for text in _INSTRUCTION.findall(listing) if not text.startswith("NOP")]
    return max(loops, key=lambda loop: _count(_TENSOR_CORE, loop), default=everything)


def _per_weight(loop: list[str], tokens: int) -> float:
    weights = _count(_TENSOR_CORE, loop) * _WEIGHTS_PER_THREAD_AND_MMA / (tokens // 8)
    return round(len(loop) / weights, 2)


def _count(pattern: re.Pattern[str], code: list[str]) -> int:
    return sum(1 for text in code if pattern.match(text))
