"""Limits, the compiler and the Python environment."""

from __future__ import annotations

import re
import shutil
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.base.installation import how_to_repair
from glm_server.diagnostics.doctor.cuda import run_with_timeout
from glm_server.diagnostics.finding import Finding
from glm_server.machine.driver import text_of
from glm_server.machine.toolchain import cuda_home, link_toolkit, toolchain_environment
from glm_server.planning.sizes import GIB, format_bytes

# The trial includes CCCL's headers, which reject a mismatched compiler, and Python.h, which
# Triton's launchers need.
_TRIAL = """
#include <Python.h>
#include <cuda/std/type_traits>
#include <cuda_runtime.h>
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
void launch(float* x) { twice<<<1, 32>>>(x); }
"""


def check_memlock(root: Path) -> Finding:
    match = re.search(r"Max locked memory\s+(\d+)", text_of(root / "proc/self/limits") or "")
    if match and int(match[1]) < GIB:
        remedy = "run `ulimit -l unlimited`; an LXC guest also needs lxc.prlimit.memlock: unlimited"
        return Finding("memlock", "warn", f"{format_bytes(int(match[1]))}, little for NCCL", remedy)
    return Finding("memlock", "ok", format_bytes(int(match[1])) if match else "unlimited")


def check_shared_memory(root: Path) -> Finding:
    folder = root / "dev/shm"
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    if free < GIB:
        detail = f"{format_bytes(free)} free; the ranks talk through it"
        return Finding(
            "/dev/shm", "fail", detail, "mount a tmpfs of 8 GiB there (docker: --shm-size)"
        )
    return Finding("/dev/shm", "ok", f"{format_bytes(free)} free")


def check_toolchain() -> Finding:
    link_toolkit()
    environment = toolchain_environment()
    remedy = f"install build-essential and python3-dev; if they are there, {how_to_repair()}"
    if missing := [
        t for t in ("gcc", "g++", "ninja") if not shutil.which(t, path=environment["PATH"])
    ]:
        return Finding("toolchain", "fail", f"not on PATH: {', '.join(missing)}", remedy)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "trial.cu"
        source.write_text(_TRIAL)
        # Call nvcc by its full path: a working nvcc on PATH would hide a broken pinned one.
        command = [
            *(str(cuda_home() / "bin/nvcc"), "-arch=sm_120", "-shared", "-Xcompiler=-fPIC"),
            *(f"-I{sysconfig.get_path('include')}", f"-L{cuda_home()}/lib64", "-cudart=shared"),
            *(str(source), "-o", str(source.with_suffix(".so"))),
        ]
        built, detail = run_with_timeout(command, 300, environment)
    if built:
        return Finding("toolchain", "ok", "nvcc compiled and linked a kernel for sm_120")
    return Finding("toolchain", "fail", detail, remedy)


def refusal_as_finding(name: str, check: Callable[[], Finding | None], detail: str = "") -> Finding:
    try:
        return check() or Finding(name, "ok", detail)
    except Refusal as refusal:
        return Finding(name, "fail", f"{refusal.subject}: {refusal.cause}", refusal.remedy)
