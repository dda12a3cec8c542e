"""`Ops` in Triton: compiled on a GPU, interpreted on a CPU."""

from glm_server.kernels.triton_ops.attention import (
    attend,
    attend_in_part,
    merge_heads,
    sparse_attention,
)
from glm_server.kernels.triton_ops.cache_writes import split_latents, store_index_keys, store_latent
from glm_server.kernels.triton_ops.expert_slots import admit_experts, copy_experts
from glm_server.kernels.triton_ops.indexer import locate, select_keys
from glm_server.kernels.triton_ops.matmul import gated_mlp, linear, per_head
from glm_server.kernels.triton_ops.mixture import experts
from glm_server.kernels.triton_ops.norms import add_norm
from glm_server.kernels.triton_ops.prefetching import prefetch
from glm_server.kernels.triton_ops.repack import allocate, fill
from glm_server.kernels.triton_ops.router import route
from glm_server.kernels.triton_ops.shards import own_rows
from glm_server.kernels.triton_ops.unpack import dequantize, embed

__all__ = [
    "add_norm",
    "admit_experts",
    "allocate",
    "attend",
    "attend_in_part",
    "copy_experts",
    "dequantize",
    "embed",
    "experts",
    "fill",
    "gated_mlp",
    "linear",
    "locate",
    "merge_heads",
    "own_rows",
    "per_head",
    "prefetch",
    "route",
    "select_keys",
    "sparse_attention",
    "split_latents",
    "store_index_keys",
    "store_latent",
]
