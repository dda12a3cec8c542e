"""The sizes of GLM-5 to 5.3, for checks and benchmarks that have no model file to read."""

from __future__ import annotations

from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, ROPE

LAYERS, DENSE_LAYERS = 78, 3
HIDDEN, VOCABULARY = 6144, 154_880
HEADS, HEAD_DIM, QUERY_LATENT = 64, 256, 2048
EXPERTS, CHOICES, EXPERT_WIDTH = 256, 8, 2048
TOPK = 2048


def dense_layers(tp: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """On one tensor-parallel rank: the rows of each of a layer's parts, and its columns."""
    return {
        "qkv_a": ((QUERY_LATENT, LATENT + ROPE), HIDDEN),
        "q_b": ((HEADS * HEAD_DIM // tp,), QUERY_LATENT),
        "o": ((HIDDEN,), HEADS * HEAD_DIM // tp),
        "indexer q": ((INDEX_HEADS * INDEX_DIM,), QUERY_LATENT),
        "head": ((VOCABULARY // tp,), HIDDEN),
    }
