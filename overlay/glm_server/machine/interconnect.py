"""How the cards talk to each other. `doctor` tests with the settings that `serve` uses."""

from __future__ import annotations

import os

from glm_server.base.environment import is_on
from glm_server.machine.toolchain import toolchain_environment

NO_PEER_TRAFFIC_VARIABLE = "NCCL_P2P_DISABLE"
# The user's environment overrides these. sglang would set the first three to the same values.
_NCCL_DEFAULTS = {
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_GRAPH_REGISTER": "0",
    "NCCL_NVLS_ENABLE": "0",
    # Before driver 595, NCCL's probe for this feature crashes if some NUMA node has no memory.
    "NCCL_CUMEM_HOST_ENABLE": "0",
}
# These kernels of sglang's write to other cards' memory, and `doctor` does not test them.
UNTESTED_COLLECTIVES_OFF = (
    "--disable-custom-all-reduce",
    "--enforce-disable-flashinfer-allreduce-fusion",
)


def allows_peer_traffic() -> bool:
    return not is_on(NO_PEER_TRAFFIC_VARIABLE, default=False)


def socket_environment(interface: str) -> dict[str, str]:
    """Binds the ranks' ports to `interface`. Otherwise they open on every interface."""
    return {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",  # without "=", NCCL matches it as a prefix
    }


def gpu_environment() -> dict[str, str]:
    return {
        **{name: os.environ.get(name, value) for name, value in _NCCL_DEFAULTS.items()},
        "CUDA_DEVICE_MAX_CONNECTIONS": "8",  # as sglang sets it
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **toolchain_environment(),
    }
