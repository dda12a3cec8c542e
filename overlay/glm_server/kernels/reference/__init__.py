"""`Ops` in plain torch: what the kernels must equal, and the default on a CPU.

It reads indices on the host, so it cannot be captured in a CUDA graph.
"""

from glm_server.kernels.reference.attention import (
    attend,
    attend_partial,
    merge_heads,
    shard_rows_of,
    sparse_attention,
    split_latents,
)
from glm_server.kernels.reference.expert_slots import admit_experts, copy_experts
from glm_server.kernels.reference.indexer import locate, select_keys, store_index_keys
from glm_server.kernels.reference.norms import add_norm
from glm_server.kernels.reference.router import route
from glm_server.kernels.reference.weights import (
    allocate,
    dequantize,
    embed,
    experts,
    fill,
    gated_mlp,
    linear,
    per_head,
    prefetch,
)

__all__ = [
    "add_norm",
    "admit_experts",
    "allocate",
    "attend",
    "attend_partial",
    "copy_experts",
    "dequantize",
    "embed",
    "experts",
    "fill",
    "gated_mlp",
    "linear",
    "locate",
    "merge_heads",
    "per_head",
    "prefetch",
    "route",
    "select_keys",
    "shard_rows_of",
    "sparse_attention",
    "split_latents",
    "store_index_keys",
]
