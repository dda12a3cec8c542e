"""The engine's command line and environment, derived from a plan."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from glm_server.base.installation import module_command
from glm_server.checkpoint.quant_types import round_up
from glm_server.machine import interconnect, pcie
from glm_server.machine.gpus import Gpu
from glm_server.planning.budget import DRAFT_TOKENS, SCORED_TOKENS
from glm_server.planning.geometry import PAGE, SPARE_TOKENS
from glm_server.planning.plan import Plan
from glm_server.serving.address import Address
from glm_server.serving.cluster import RENDEZVOUS_SCHEME, Cluster
from glm_server.serving.ram_cache import ram_cache_flags, ram_cache_tokens
from glm_server.serving.scratch import scratch_environment
from glm_server.serving.settings import Settings
from glm_server.serving.warm_up import WarmUp

REPLY_PARSER = "glm5"
# A CPU's pool takes real RAM at once, and a CPU is too slow to fill a longer context.
_CPU_CONTEXT = 65_536
# The user's flags come later, and so override these.
_SERVICE_FLAGS = (
    "--served-model-name=glm-5",
    f"--reasoning-parser={REPLY_PARSER}",
    f"--tool-call-parser={REPLY_PARSER}",
    "--constrained-json-max-whitespace-cnt=32",  # or a model can pad its JSON without end
    "--max-queued-requests=1024",
    # Turn off uvicorn's access log. It repeats our own line for each request, and shows whatever a
    # client put in the URL.
    *("--uvicorn-access-log-exclude-prefixes", "/"),
    "--enable-cache-report",
    "--enable-metrics",
    "--sleep-on-idle",
    "--skip-server-warmup",  # sglang's warm-up has no API key; the supervisor sends ours instead
)
_UNUSED_COMPILERS_OFF = {
    # Compiling would stall all requests at the first repetition penalty.
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",  # our decoder calls none of its kernels
}


@dataclass(frozen=True)
class Launch:
    plan: Plan
    address: Address
    settings: Settings = field(default_factory=Settings)
    sglang_flags: tuple[str, ...] = ()
    cluster: Cluster = field(default_factory=Cluster)
    gpus: tuple[Gpu, ...] = ()

    @property
    def context(self) -> int:
        workload = self.plan.workload
        return workload.context or (
            min(self.plan.context, _CPU_CONTEXT) if workload.on_cpu else self.plan.context
        )

    @property
    def pool_tokens(self) -> int | None:
        """The size of the cache pool. None, when --force overrode the plan, lets sglang choose."""
        workload = self.plan.workload
        wanted = self.context * workload.conversations
        usable = max(wanted, _CPU_CONTEXT if workload.on_cpu else self.context * workload.requests)
        pool = min(self.plan.max_tokens, round_up(usable + SPARE_TOKENS, PAGE))
        return pool if self.plan.fits else None

    @property
    def ram_cache_tokens(self) -> int:
        size = self.settings.ram_cache_bytes
        return size and ram_cache_tokens(self.plan, self.pool_tokens or self.context, size)

    @property
    def warm_up(self) -> WarmUp:
        workload, topk = self.plan.workload, self.plan.model.config.index_topk
        return WarmUp(workload.prefill_chunk, workload.requests, topk, compiles=not workload.on_cpu)

    @property
    def _rendezvous(self) -> str:
        return f"{self.cluster.addresses[0]}:{self.cluster.port + 1}"

    def command(self) -> list[str]:
        plan, workload, model = self.plan, self.plan.workload, self.plan.model
        # If more memory is in use than planned, sglang shrinks the pool to keep this fraction free.
        kept_free = max(stage.workspace / stage.memory for stage in plan.stages)
        flags = {
            "model-path": model.path,
            "host": self.address.ip,
            "port": self.address.port,
            "device": workload.device,
            "tp-size": plan.tp,
            "pp-size": plan.pp,
            "dtype": workload.dtype,
            "kv-cache-dtype": _cache_type(plan),
            "context-length": self.context,
            "max-total-tokens": self.pool_tokens,
            "max-running-requests": workload.requests,
            "chunked-prefill-size": workload.prefill_chunk,
            "max-prefill-tokens": workload.prefill_chunk,
            "mem-fraction-static": f"{max(1 - kept_free, 0.5):.3f}",
        }
        if not self.cluster.rank:
            flags |= {"ssl-certfile": self.settings.tls_cert, "ssl-keyfile": self.settings.tls_key}
        if workload.mtp:
            flags |= {
                "speculative-algorithm": "EAGLE",
                "speculative-eagle-topk": 1,
                "speculative-num-steps": DRAFT_TOKENS - 1,
                "speculative-num-draft-tokens": DRAFT_TOKENS,
            }
        if self.cluster.size > 1:
            flags |= {
                "nnodes": self.cluster.size,
                "node-rank": self.cluster.rank,
                "dist-init-addr": self._rendezvous,
            }
        words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        # With mixed chunks, decoding requests get a token during each chunk of another's prefill.
        # Those tokens count towards the chunk, and sglang schedules no prompt unless a page is
        # left.
        if workload.prefill_chunk - workload.requests >= PAGE:
            words.append("--enable-mixed-chunk")
        if not workload.on_cpu:
            words += interconnect.UNTESTED_COLLECTIVES_OFF
        if self.ram_cache_tokens:
            words += ram_cache_flags(self.ram_cache_tokens / (self.pool_tokens or self.context))
        engine = module_command("glm_server.engine.launch")
        return [*engine, *words, *_SERVICE_FLAGS, *self.sglang_flags]

    def environment(self, scratch: Path) -> dict[str, str]:
        plan, cluster = self.plan, self.cluster
        shared, private = (
            f"{RENDEZVOUS_SCHEME}://{self._rendezvous}",
            f"file://{scratch}/rendezvous",
        )
        shards = plan.shards if plan.shards > 1 else None
        slots = plan.offload.slots if plan.offload.sizes else None
        environment = {
            **replace(self.settings, cache_shards=shards, expert_slots=slots).as_environment(),
            "SGLANG_LOGPROB_CHUNK_SIZE": str(SCORED_TOKENS),
            # A grammar can rule out every token, and sampling would then crash the server. NaN from
            # the model itself is detected before sglang sanitizes it.
            "SGLANG_SANITIZE_NAN_LOGITS": "1",
            # These dumps would delay a crashed engine's exit by a minute.
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
            # Without these, sglang's internal ports open on every interface.
            "SGLANG_HOST_IP": cluster.own_address,
            **interconnect.socket_environment(cluster.interface),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": shared if cluster.size > 1 else private,
            **scratch_environment(scratch),
        }
        if plan.pp > 1:
            sizes = (str(len(stage.layers)) for stage in plan.stages)
            environment["SGLANG_PP_LAYER_PARTITION"] = ",".join(sizes)
        if plan.workload.on_cpu:
            on_cpu = cpu_environment(plan.tp * plan.pp, plan.workload.mtp)
            return environment | on_cpu | {"CUDA_VISIBLE_DEVICES": ""}
        environment |= _UNUSED_COMPILERS_OFF
        one_group = self.gpus[: plan.tp] if plan.pp == cluster.size == 1 else ()
        return environment | interconnect.gpu_environment() | pcie.environment(one_group)


def _cache_type(plan: Plan) -> str:
    # Name bf16 explicitly: sglang's own backend takes "auto" to mean fp8 on some cards.
    return (
        "fp8_e4m3" if plan.workload.fp8_cache else "auto" if plan.workload.float32 else "bfloat16"
    )


def cpu_environment(ranks: int, drafts: bool) -> dict[str, str]:
    """What sglang needs to run on a CPU. Its processes read these as they import."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    environment = {
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks),
        "OMP_WAIT_POLICY": "PASSIVE",  # ranks share cores, and a spinning thread starves the rest
        "SGLANG_ROPE_CACHE_FP32": "1",
    }
    # sglang's speculative worker has small Triton kernels of its own.
    return environment | ({"TRITON_INTERPRET": "1"} if drafts else {})
