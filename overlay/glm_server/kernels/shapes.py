"""GLM-5's sizes on one tensor-parallel rank."""

from __future__ import annotations

HIDDEN, HEADS, VOCABULARY = 6144, 64, 154880
EXPERTS, CHOICES, EXPERT_WIDTH, DENSE_WIDTH = 256, 8, 2048, 12288
TOPK = 2048


def dense_layers(tp: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """The rows of each part, and the columns."""
    return {
        "qkv_a": ((2048, 576), HIDDEN),
        "q_b": ((HEADS * 256 // tp,), 2048),
        "o": ((HIDDEN,), HEADS * 256 // tp),
        "indexer q": ((4096,), 2048),
        "head": ((VOCABULARY // tp,), HIDDEN),
    }
