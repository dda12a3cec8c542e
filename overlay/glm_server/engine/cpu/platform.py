"""A platform for any CPU. It is marked out-of-tree, so that sglang runs its plain torch ops."""

from __future__ import annotations

from collections.abc import Callable

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities
from torch import Tensor

from glm_server.engine.cpu.speculation import verify_slots


class PortableCpu(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == "EAGLE"

    def get_speculative_cache_locs_fn(self) -> Callable[..., Tensor]:
        return verify_slots

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        # Imported here to avoid a cycle: sglang's pools import this platform.
        from glm_server.engine.cpu.pool import CpuPool

        return CpuPool if kind == "dsa" else None
