"""Checks that the host has the RAM that --expert-ram and --ram-cache pin together."""

from __future__ import annotations

import resource

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.machine.memory import usable_ram
from glm_server.planning.budget import CPU_RESERVE
from glm_server.planning.plan import Plan
from glm_server.planning.sizes import GIB, format_bytes

_PER_PROCESS = 3 * GIB  # an allowance, for each rank and for the HTTP server


def check_pinned_ram(plan: Plan, ram_cache_bytes: int) -> None:
    sizes = {"--expert-ram": plan.expert_ram_bytes, "--ram-cache": ram_cache_bytes}
    subject = " and ".join(f"{flag} ({format_bytes(size)})" for flag, size in sizes.items() if size)
    if not subject:
        return
    ranks, ram = plan.tp * plan.pp // plan.workload.hosts, usable_ram()
    beside = (ranks + 1) * (CPU_RESERVE if plan.workload.on_cpu else _PER_PROCESS)
    state = (
        f"{format_bytes(ram.available)} are free, and the server needs {format_bytes(beside)} more"
    )
    if sum(sizes.values()) + beside > ram.total:
        if ram.is_limited:
            cause = f"this cgroup is limited to {format_bytes(ram.total)}; {state}"
            raise Refusal(subject, cause, "give less, or raise glm_server_guest_memory_gib")
        raise Refusal(subject, f"the host has {format_bytes(ram.total)}; {state}", "give less")
    if sum(sizes.values()) + beside > ram.available:
        raise TransientRefusal(
            subject, f"would fit, but only {state}", "give less, or free some RAM"
        )


def raise_memlock_limit() -> None:
    """InfiniBand needs this. CUDA pins memory without regard to the limit."""
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
