"""Settings that make the demo run the way a given model would, for `selftest`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.model import Checkpoint
from glm_server.demo.lines import DEMO_MODEL
from glm_server.serving.cluster import Cluster
from glm_server.serving.memory_check import Machine
from glm_server.serving.ram_cache import ram_cache_bytes_per_token
from glm_server.serving.settings import Settings

SMALL_POOL = 4096  # tokens; with a RAM cache, a few prompts then evict a prefix to RAM
_CONTEXT, _REQUESTS, _CHUNK = 8192, 8, 1024
# sglang's flags that say how to use the cards. Its other flags may suit only the real model.
_HARDWARE_FLAG = re.compile(
    r"--(disable-|base-gpu-id|gpu-id-step|(sampling|grammar|hicache-io)-backend|hicache-mem-layout"
    r"|.*(cuda-graph|nccl-nvls|all-?reduce|symm-mem|p2p|deterministic))"
)


@dataclass(frozen=True)
class DemoSetup:
    settings: Settings
    sglang_flags: tuple[str, ...]
    left_out: tuple[str, ...]  # the names of sglang's other flags

    @classmethod
    def of(
        cls, model: Checkpoint, flags: Sequence[str], asked: Settings, machine: Machine
    ) -> DemoSetup:
        """With several hosts, the demo runs on this host's ranks only."""
        hosts = Cluster.named(asked.hosts, asked.cluster_interface, asked.cluster_port).size
        on_cpu = not machine.gpus
        plan = machine.plan(model, asked.workload(on_cpu=on_cpu, hosts=hosts), only_free=False)
        ranks = plan.tp * plan.pp // hosts
        tp = min(plan.tp, ranks)
        settings = Settings(
            device=asked.device,
            tp=tp,
            pp=min(ranks // tp, 2),
            context=str(_CONTEXT),
            cache_shards=math.gcd(plan.shards, tp),
            kv_cache_dtype=plan.workload.kv_cache_dtype,
            mtp=asked.mtp,
            dtype=asked.dtype,
            kernels=asked.kernels,
            chunked_prefill_size=min(asked.chunked_prefill_size, _CHUNK),
            max_running_requests=_REQUESTS,
            start_timeout=asked.start_timeout,
            stall_timeout=asked.stall_timeout,
        )
        if asked.expert_ram_bytes:  # too few slots for the demo, so that it evicts and spills
            slots = min(asked.expert_slots or 2, 4)
            settings = replace(settings, expert_ram="1GiB", expert_slots=slots)
        kept, left_out = _hardware_flags(flags)
        if asked.ram_cache_bytes:
            demo = machine.plan(
                open_model(DEMO_MODEL), settings.workload(on_cpu=on_cpu), only_free=False
            )
            # sglang sizes the RAM cache as a multiple of the pool, so SMALL_POOL shrinks it too.
            size = 4 * _CONTEXT * _REQUESTS * ram_cache_bytes_per_token(demo)
            settings = replace(settings, ram_cache=f"{size >> 20}MiB")
            kept.append(f"--max-total-tokens={SMALL_POOL}")
        return cls(settings, tuple(kept), tuple(left_out))

    @property
    def arguments(self) -> list[str]:
        return [*self.settings.as_flags(), *self.sglang_flags]


def _hardware_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags to pass on, with their values, and the names of the rest."""
    starts = [n for n, word in enumerate(flags) if word.startswith("--")]
    kept: list[str] = []
    left_out = []
    for start, end in itertools.pairwise([*starts, len(flags)]):
        if _HARDWARE_FLAG.match(name := flags[start].partition("=")[0]):
            kept += flags[start:end]
        else:
            left_out.append(name)
    return kept, left_out
