"""Compiles a recorded launch exactly as Triton would on the card, and reads its machine code."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from glm_server.kernels.triton_ops.launch import Launch

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([A-Z][^;]*);", re.MULTILINE)
_TENSOR_CORE = re.compile(r"[HIQ]G?MMA|UTC\w*MMA")
_WIDE_LOAD = re.compile(r"LDG(STS)?\S*\.128")
_WEIGHTS_PER_MMA = 16 * 16


@dataclass(frozen=True)
class KernelReport:
    name: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    tensor_core_ops: int
    wide_loads: int  # of 128 bits, from global memory
    instructions_per_weight: float | None  # in a matmul's main loop


def compile_launch(launch: Launch, capability: int) -> Any:
    """Arguments are specialized by Triton's own code: alignment decides how wide loads are."""
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    knobs = triton.knobs
    # A real launch adds these, and they are part of the disk cache's key.
    keywords = launch.options | {
        "debug": knobs.runtime.debug,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
    }
    options, *source = kernel._pack_args(backend, keywords, *bind(*launch.args, **keywords))
    return triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)


def disassemble(compiled: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        nvidia = triton.knobs.nvidia
        commands = (nvidia.cuobjdump.path, "-res-usage"), (nvidia.nvdisasm.path, "-c", "-ndf")
        return "".join(subprocess.check_output([*line, file.name], text=True) for line in commands)


def report(launch: Launch, capability: int) -> KernelReport:
    compiled = compile_launch(launch, capability)
    listing = disassemble(compiled)
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", listing))
    code = [text for _, text in _INSTRUCTION.findall(listing)]
    tile = launch.options.get("TILE")
    return KernelReport(
        name=launch.name,
        shared_bytes=compiled.metadata.shared,
        registers=int(usage["REG"]),
        spill_bytes=int(usage["STACK"]),
        tensor_core_ops=_count(_TENSOR_CORE, code),
        wide_loads=_count(_WIDE_LOAD, code),
        instructions_per_weight=_per_weight(main_loop(listing), tile.tokens) if tile else None,
    )


def main_loop(listing: str) -> list[str]:
    """The loop with the most tensor-core work; all the code if there is none, as when unrolled."""
    loops = []
    for jump in re.finditer(r"BRA\S* .*`\((\.L_x_\d+)\)", listing):
        label = listing.find(f"\n{jump[1]}:")
        loops.append([text for _, text in _INSTRUCTION.findall(listing[label : jump.end() + 4])])
    loops = [loop for loop in loops if _count(_TENSOR_CORE, loop)]
    everything = [text for _, text in _INSTRUCTION.findall(listing) if not text.startswith("NOP")]
    return max(loops, key=lambda loop: _count(_TENSOR_CORE, loop), default=everything)


def _per_weight(loop: list[str], tokens: int) -> float:
    weights_per_thread = _count(_TENSOR_CORE, loop) * _WEIGHTS_PER_MMA / (tokens // 8) / 32
    return round(len(loop) / weights_per_thread, 2)


def _count(pattern: re.Pattern[str], code: list[str]) -> int:
    return sum(1 for text in code if pattern.match(text))
