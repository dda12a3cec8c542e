"""Holds a plan against this machine's memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import psutil

from glm_server.checkpoint.local import Model
from glm_server.errors import PassingRefusal, Refusal
from glm_server.host.gpus import Gpu, visible_gpus
from glm_server.host.service import STOP_THE_SERVICE, service_is_running_elsewhere
from glm_server.planning.budget import Workload
from glm_server.planning.plan import Plan, make_plan
from glm_server.planning.remedies import remedies_for, shortfall_of
from glm_server.planning.sizes import format_bytes


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]  # none: the CPU

    @classmethod
    def detect(cls, device: str) -> Machine:
        gpus = () if device == "cpu" else tuple(visible_gpus())
        if device == "cuda" and not gpus:
            # At boot, the driver may not be up yet.
            raise PassingRefusal("--device cuda", "no GPU is visible", "run `glm-server doctor`")
        return cls(gpus)

    def __str__(self) -> str:
        names = sorted({gpu.name for gpu in self.gpus})
        return f"{len(self.gpus)} x {', '.join(names)}" if names else "the CPU, with no GPU"

    def plan(self, model: Model, load: Workload, *, only_free: bool) -> Plan:
        if self.gpus:
            cards = [gpu.free_bytes if only_free else gpu.total_bytes for gpu in self.gpus]
            return make_plan(model, cards, load)
        load = replace(load, tp=load.tp or 1, on_cpu=True)
        ranks, memory = (load.tp or 1) * (load.pp or 1), psutil.virtual_memory()
        share = (memory.available if only_free else memory.total) // ranks
        return make_plan(model, [share] * ranks, load)

    def admit(self, model: Model, load: Workload, *, force: bool) -> Plan:
        plan = self.plan(model, load, only_free=True)
        if plan.fits or force:
            return plan
        idle = self.plan(model, load, only_free=False)
        if not idle.fits:
            options = "; or ".join([*remedies_for(idle), "--force, to try anyway"])
            raise Refusal(model.files[0], f"does not fit on {self}: {shortfall_of(idle)}", options)
        held = format_bytes(sum(idle.cards) - sum(plan.cards))
        cause = f"would fit, but other programs hold {held}, so it is {shortfall_of(plan)}"
        stop = "stop them (`nvidia-smi` lists them)" if self.gpus else "stop them"
        remedy = STOP_THE_SERVICE if service_is_running_elsewhere() else f"{stop}, or give --force"
        raise PassingRefusal(model.files[0], cause, remedy)
