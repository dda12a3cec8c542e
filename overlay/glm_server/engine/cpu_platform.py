"""sglang on any CPU. Marked out-of-tree, a platform runs sglang's plain torch ops."""

from __future__ import annotations

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities


class PortableCpu(CpuSRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        # The pools import this platform.
        from glm_server.engine.cpu_pool import CpuPool

        return CpuPool if kind == "dsa" else None
