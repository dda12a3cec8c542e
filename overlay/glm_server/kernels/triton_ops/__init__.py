"""`Ops` in Triton: compiled on a GPU, interpreted on a CPU."""

from glm_server.kernels.triton_ops.attention import sparse_attention
from glm_server.kernels.triton_ops.cache_writes import store_index_keys, store_latent
from glm_server.kernels.triton_ops.indexer import locate, select_keys
from glm_server.kernels.triton_ops.matmul import experts, gated_mlp, linear
from glm_server.kernels.triton_ops.repack import allocate, fill
from glm_server.kernels.triton_ops.unpack import dequantize, embed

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
