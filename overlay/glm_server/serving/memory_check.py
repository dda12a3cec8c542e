"""Checks a plan against this machine's memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.checkpoint.model import Checkpoint
from glm_server.machine.gpus import Gpu, visible_gpus
from glm_server.machine.service import STOP_THE_SERVICE, service_is_running_elsewhere
from glm_server.planning.budget import Workload
from glm_server.planning.plan import Plan, make_plan
from glm_server.planning.remedies import remedies_for, shortfall_of
from glm_server.planning.sizes import format_bytes

Memory = Sequence[Sequence[int]]  # the usable and free bytes of each card, or of the RAM


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]  # none: the CPU
    # Every host's memory; until the hosts have met, all are assumed to equal this one.
    hosts: Sequence[Memory] = ()

    @classmethod
    def detect(cls, device: str) -> Machine:
        gpus = () if device == "cpu" else tuple(visible_gpus())
        if device == "cuda" and not gpus:
            # At boot, the driver may not be up yet.
            raise TransientRefusal("--device cuda", "no GPU is visible", "run `glm-server doctor`")
        return cls(gpus)

    def __str__(self) -> str:
        names = sorted({gpu.name for gpu in self.gpus})
        return f"{len(self.gpus)} x {', '.join(names)}" if names else "the CPU, with no GPU"

    def memory(self) -> Memory:
        ram = psutil.virtual_memory()
        cards = [(gpu.usable_bytes, gpu.free_bytes) for gpu in self.gpus]
        return cards or [(ram.total, ram.available)]

    def plan(self, model: Checkpoint, workload: Workload, *, only_free: bool) -> Plan:
        memories = self.hosts or [self.memory()] * workload.hosts
        hosts = [[free if only_free else total for total, free in host] for host in memories]
        if self.gpus:
            each = min(map(len, hosts))
            return make_plan(model, [card for host in hosts for card in host[:each]], workload)
        tp = workload.tp or workload.shards or 1
        each = (
            -(-tp * (workload.pp or 1) // workload.hosts)
            if workload.pp or tp % workload.hosts == 0
            else tp
        )
        ram_per_rank = [ram // each for (ram,) in hosts for _ in range(each)]
        return make_plan(model, ram_per_rank, replace(workload, tp=tp, on_cpu=True))

    def plan_or_refuse(self, model: Checkpoint, workload: Workload, *, force: bool) -> Plan:
        """Plans for the memory that is free now. Refuses if that does not fit, unless forced."""
        plan = self.plan(model, workload, only_free=True)
        if plan.fits or force:
            return plan
        idle = self.plan(model, workload, only_free=False)
        if not idle.fits:
            options = "; or ".join([*remedies_for(idle), "--force, to try anyway"])
            raise Refusal(model.files[0], f"does not fit on {self}: {shortfall_of(idle)}", options)
        held = format_bytes(sum(idle.cards) - sum(plan.cards))
        cause = f"would fit, but other programs hold {held}, so it is {shortfall_of(plan)}"
        stop = "stop them (`nvidia-smi` lists them)" if self.gpus else "stop them"
        remedy = STOP_THE_SERVICE if service_is_running_elsewhere() else f"{stop}, or give --force"
        raise TransientRefusal(model.files[0], cause, remedy)
