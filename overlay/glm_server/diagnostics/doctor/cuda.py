"""Checks that use the GPUs. Each runs in its own processes, since a broken GPU can hang it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from glm_server.base.installation import module_command
from glm_server.diagnostics.finding import Finding
from glm_server.machine import interconnect, pcie
from glm_server.machine.gpus import OLDEST_CAPABILITY, Gpu

_LEAST_GB_PER_SECOND = 20  # 16 lanes of PCIe 4 carry up to 31
_NO_PEER_TRAFFIC = f"{interconnect.NO_PEER_TRAFFIC_VARIABLE}=1"
_CU_INIT = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
_CU_INIT_REMEDIES = {
    "3": "turn HMM off, as the hmm check says",
    "100": "pass the GPUs to this guest, and check CUDA_VISIBLE_DEVICES",
    "803": "make libcuda's version the kernel module's",
}


def run_with_timeout(
    command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None
) -> tuple[bool, str]:
    """Returns whether the command succeeded in time, and its last line or its error."""
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    except OSError as error:
        return False, f"{command[0]}: {error.strerror}"
    try:
        lines = process.communicate(timeout=seconds)[0].strip().splitlines() or [""]
    except subprocess.TimeoutExpired:
        return False, f"no answer in {seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    errors = [line for line in lines if "error" in line.lower()] if process.returncode else []
    return process.returncode == 0, (errors or lines)[-1][:300]


def check_cu_init() -> Finding:
    ran, result = run_with_timeout([sys.executable, "-c", _CU_INIT], 60)
    if ran and result == "0":
        return Finding("cuInit", "ok", "CUDA starts")
    remedy = _CU_INIT_REMEDIES.get(result, "mend the checks above; failing that, reboot the host")
    return Finding("cuInit", "fail", f"returned {result}" if ran else result, remedy)


def check_capability(gpus: Sequence[Gpu]) -> Finding:
    cards = sorted({f"{gpu.name} (SM{gpu.capability[0]}{gpu.capability[1]})" for gpu in gpus})
    detail = f"{len(gpus)} x {', '.join(cards)}"
    if not gpus:
        return Finding("capability", "fail", "no GPU is visible", "check CUDA_VISIBLE_DEVICES")
    if min(gpu.capability for gpu in gpus) < OLDEST_CAPABILITY:
        remedy = "the kernels need SM80 or newer; hide older cards with CUDA_VISIBLE_DEVICES"
        return Finding("capability", "fail", detail, remedy)
    return Finding("capability", "ok", detail)


def check_host_copies() -> Finding:
    """Measures copies from RAM to each card, which limit the speed of --expert-ram."""
    command = module_command("glm_server.diagnostics.doctor.host_copy")
    passed, detail = run_with_timeout(command, 180, interconnect.gpu_environment())
    if not passed:
        return Finding("PCIe speed", "warn", f"was not measured: {detail}", "mend the checks above")
    rates = json.loads(detail)
    detail = f"{', '.join(f'{rate:.0f}' for rate in rates)} GB/s from RAM to each card"
    if min(rates, default=0) < _LEAST_GB_PER_SECOND:
        return Finding("PCIe speed", "warn", detail, "use x16 slots of PCIe 4 or 5, with no riser")
    return Finding("PCIe speed", "ok", detail)


def check_all_reduce(ranks: int, backend: str = "nccl", seconds: float = 180) -> Finding:
    if ranks < 2:
        return Finding("all-reduce", "skip", "it takes two GPUs")
    passed, detail = _on_ranks("collectives", backend, ranks, seconds)
    has_peer_traffic = interconnect.allows_peer_traffic()
    if passed:
        return Finding(
            "all-reduce", "ok", detail + ", with no peer traffic" * (not has_peer_traffic)
        )
    remedy = "check /dev/shm, and run it again with NCCL_DEBUG=WARN"
    if has_peer_traffic:
        pcie.forget()
        remedy = f"mend iommu and acs, or set {_NO_PEER_TRAFFIC} (the playbook: in glm_server_env)"
    return Finding("all-reduce", "fail", detail, remedy)


def check_pcie_all_reduce(gpus: Sequence[Gpu], backend: str = "nccl") -> Finding:
    """Compares the PCIe all-reduce with NCCL's, and records for `serve` whether to use it.

    It affects only speed, so the worst finding is a warning.
    """
    name = "PCIe all-reduce"
    ranks = next((count for count in pcie.RANKS if count <= len(gpus)), 0)
    if not ranks:
        return Finding(name, "skip", "it takes two GPUs")
    if not interconnect.allows_peer_traffic():
        return Finding(name, "skip", f"{_NO_PEER_TRAFFIC} keeps it off")
    pcie.forget()
    passed, detail = _on_ranks("pcie_all_reduce", backend, ranks, seconds=900)  # it compiles first
    if not passed:
        return Finding(name, "warn", f"stays off: {detail}", "mend iommu and acs, for more speed")
    times = json.loads(detail)
    pairs = list(zip(times["pcie"], times["nccl"], strict=True))
    figures = " and ".join(f"{ours:.0f} us against NCCL's {nccl:.0f}" for ours, nccl in pairs)
    if any(ours >= nccl for ours, nccl in pairs):
        return Finding(name, "ok", f"stays off: {figures}")
    pcie.remember(gpus[:ranks])
    return Finding(name, "ok", f"on for --tp {ranks}: {figures}")


def _on_ranks(module: str, backend: str, ranks: int, seconds: float) -> tuple[bool, str]:
    command = module_command(f"glm_server.diagnostics.doctor.{module}", backend, str(ranks))
    as_served = interconnect.socket_environment("lo") | interconnect.gpu_environment()
    return run_with_timeout(command, seconds, as_served)
