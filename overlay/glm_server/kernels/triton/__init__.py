"""`Ops` in Triton. Each op's folder has its host code, its kernels and its choice of tiles."""

from glm_server.kernels.triton.attention.cache_writes import (
    split_latents,
)
from glm_server.kernels.triton.attention.shard_rows import shard_rows_of
from glm_server.kernels.triton.attention.sparse import (
    attend,
    attend_partial,
    merge_heads,
    sparse_attention,
)
from glm_server.kernels.triton.indexer.key_cache import store_index_keys
from glm_server.kernels.triton.indexer.selection import locate, select_keys
from glm_server.kernels.triton.matmul.dense import gated_mlp, linear, per_head
from glm_server.kernels.triton.moe.expert_slots import admit_experts, copy_experts
from glm_server.kernels.triton.moe.experts import experts
from glm_server.kernels.triton.moe.router import route
from glm_server.kernels.triton.norms import add_norm
from glm_server.kernels.triton.quant.dequantize import dequantize, embed
from glm_server.kernels.triton.quant.repack import allocate, fill
from glm_server.kernels.triton.runtime.prefetch import prefetch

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
