"""The engine's command line and environment."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

from glm_server.checkpoint.local import Model
from glm_server.checkpoint.model import GgufModel
from glm_server.host.address import Address
from glm_server.host.toolchain import toolchain_environment
from glm_server.settings import INDEX_SHARING_VARIABLE, KERNELS_VARIABLE, cpu_environment


@dataclass(frozen=True)
class Launch:
    model: Model
    address: Address
    device: str
    tp: int
    dtype: str
    context: int | None
    kv_cache_dtype: str
    kernels: str
    index_sharing: str
    extra: tuple[str, ...]

    def command(self) -> list[str]:
        model = self.model
        flags = {
            "model-path": model.files[0] if isinstance(model, GgufModel) else model.folder,
            "host": self.address.ip,
            "port": self.address.port,
            "device": self.device,
            "tp-size": self.tp,
            "dtype": self.dtype,
            "kv-cache-dtype": self.kv_cache_dtype,
            "context-length": self.context,
            "max-running-requests": 128,
            "max-total-tokens": 16384 if self.device == "cpu" else None,
        }
        words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        return [
            sys.executable,
            "-P",
            "-m",
            "glm_server.engine.launch",
            *words,
            "--skip-server-warmup",
            *self.extra,
        ]

    def environment(self, scratch: Path) -> dict[str, str]:
        environment = {
            KERNELS_VARIABLE: self.kernels,
            INDEX_SHARING_VARIABLE: self.index_sharing,
            # Without these, sglang's internal ports open on every interface.
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
            "TMPDIR": str(scratch),
        }
        if self.device == "cpu":
            return (
                environment | cpu_environment(self.tp, self.kernels) | {"CUDA_VISIBLE_DEVICES": ""}
            )
        return environment | toolchain_environment() | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
