"""`Ops` in plain torch: what the kernels must equal, and the default on a CPU.

It reads indices on the host, so it cannot be captured in a CUDA graph.
"""

from glm_server.kernels.reference.attention import sparse_attention, store_latent
from glm_server.kernels.reference.indexer import locate, select_keys, store_index_keys
from glm_server.kernels.reference.weights import (
    allocate,
    dequantize,
    embed,
    experts,
    fill,
    gated_mlp,
    linear,
)

__all__ = [
    "allocate",
    "dequantize",
    "embed",
    "experts",
    "fill",
    "gated_mlp",
    "linear",
    "locate",
    "select_keys",
    "sparse_attention",
    "store_index_keys",
    "store_latent",
]
