"""All that a user can choose for a server, as typed. `serve`, `plan` and `selftest` share it."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from glm_server.base.errors import Refusal
from glm_server.planning.budget import Workload
from glm_server.planning.geometry import PAGE
from glm_server.planning.sizes import parse_bytes, parse_tokens

SETTINGS_VARIABLE = "GLM_SERVER_SETTINGS"
# For plain `sglang serve`, which has no flags of ours.
_OWN_VARIABLES = {"kernels": "GLM_SERVER_KERNELS", "index_sharing": "GLM_SERVER_INDEX_SHARING"}
_BF16, _FP32, _FP8 = ("auto", "bfloat16", "bf16"), ("float32", "fp32", "float"), ("fp8_e4m3", "fp8")


@dataclass(frozen=True)
class Settings:
    """Each field is the flag of its name. `cli/options.py` has their help."""

    host: str = "127.0.0.1"
    port: int = 30000
    # These are never printed or passed to the engine, since a user may give the key itself as a
    # path.
    api_key_file: Path | None = field(default=None, repr=False)
    admin_key_file: Path | None = field(default=None, repr=False)
    extra_key_file: Path | None = field(default=None, repr=False)
    max_requests_per_key: int | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    cors_origin: list[str] | None = None
    allowed_host: list[str] | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    tp: int | None = None
    pp: int | None = None
    context: str | None = None
    conversations: int | None = None
    cache_shards: int | None = None
    kv_cache_dtype: str = "auto"
    mtp: bool = False
    ram_cache: str | None = None
    expert_ram: str | None = None
    expert_slots: int | None = None
    hosts: str | None = None
    cluster_interface: str | None = None
    cluster_port: int = 30100
    dtype: str = "bfloat16"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    index_sharing: str = "auto"
    chunked_prefill_size: int = Workload.prefill_chunk
    max_running_requests: int = Workload.requests
    start_timeout: float = 1200  # first starts compile kernels for minutes
    stall_timeout: float = 120
    drain_timeout: float = 60
    force: bool = False
    verbose: bool = False

    @property
    def ram_cache_bytes(self) -> int:
        """The size of the RAM cache on each host."""
        return parse_bytes(self.ram_cache, "--ram-cache") if self.ram_cache else 0

    @property
    def expert_ram_bytes(self) -> int:
        return parse_bytes(self.expert_ram, "--expert-ram") if self.expert_ram else 0

    def workload(self, *, on_cpu: bool, hosts: int = 1) -> Workload:
        float32, cache = self.dtype.lower() in _FP32, self.kv_cache_dtype.lower()
        if self.dtype.lower() not in _BF16 and not (float32 and on_cpu):
            cause = "this model needs bfloat16's range; float32 is for exact comparison on a CPU"
            raise Refusal(f"--dtype {self.dtype}", cause, "use bfloat16")
        if cache not in ("auto", *_FP8, *(_FP32 if float32 else _BF16)):
            cause = "not a cache type that the kernels read at this --dtype"
            raise Refusal(f"--kv-cache-dtype {self.kv_cache_dtype}", cause, "use auto or fp8_e4m3")
        if on_cpu and self.kernels == "triton":
            raise triton_needs_a_gpu()
        if self.chunked_prefill_size % PAGE:
            subject = f"--chunked-prefill-size {self.chunked_prefill_size}"
            raise Refusal(subject, "not whole pages", f"give a multiple of {PAGE}")
        return Workload(
            tp=self.tp,
            pp=self.pp,
            hosts=hosts,
            context=None if self.context is None else parse_tokens(self.context),
            fp8_cache=cache in _FP8,
            float32=float32,
            on_cpu=on_cpu,
            repacked=not on_cpu and self.kernels != "torch",
            prefill_chunk=self.chunked_prefill_size,
            requests=self.max_running_requests,
            mtp=self.mtp,
            expert_ram=self.expert_ram_bytes,
            expert_slots=self.expert_slots,
            shards=self.cache_shards,
            conversations=self.conversations or 1,
            may_use_fp8=bool(self.conversations) and cache == "auto" and not float32,
        )

    def _chosen(self) -> dict[str, object]:
        values = ((each, getattr(self, each.name)) for each in fields(self) if each.repr)
        return {each.name: value for each, value in values if value != each.default}

    def as_flags(self) -> list[str]:
        """The flags that give another `glm-server serve` these settings, except for key files."""
        flags = []
        for name, values in self._chosen().items():
            flag = f"--{name.replace('_', '-')}"
            for value in values if isinstance(values, list) else [values]:
                flags.append(flag if value is True else f"{flag}={value}")
        return flags

    def as_environment(self) -> dict[str, str]:
        """Passes the settings to the engine's processes, which read them with `engine_settings`."""
        return {SETTINGS_VARIABLE: json.dumps(self._chosen())}


def triton_needs_a_gpu() -> Refusal:
    return Refusal("--kernels triton", "the Triton kernels run only on a GPU", "leave it out")


@functools.cache
def engine_settings() -> Settings:
    """In an engine process: the settings that `glm-server serve` passed to it."""
    if text := os.environ.get(SETTINGS_VARIABLE):
        return Settings(**json.loads(text))
    chosen: dict = {name: os.environ.get(it, "auto") for name, it in _OWN_VARIABLES.items()}
    if chosen["kernels"] not in ("auto", "triton", "torch"):
        cause = f"is {chosen['kernels']!r}"
        raise Refusal(_OWN_VARIABLES["kernels"], cause, "set it to auto, triton or torch")
    return Settings(**chosen)
