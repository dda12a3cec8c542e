"""The memory that the kernels take: weights in their layout, and scratch."""

from __future__ import annotations

from glm_server.checkpoint.quant_types import QuantType, round_up

# The kernels' layout pads a matrix to these multiples.
PACKED_ROWS, PACKED_COLUMNS = 16, 256
# The most that choosing keys allocates at once, whatever the context and the batch.
INDEXER_SCRATCH_BYTES = 512 << 20
# The most that a layer's experts allocate, or a dense matrix dequantized for a long prefill.
MATMUL_SCRATCH_BYTES = 1 << 30


def top_k_segment(topk: int) -> int:
    """How many scores one top-k program holds. A longer context runs different kernels."""
    return max(512, 8 << (topk - 1).bit_length())


def packed_size(quant: QuantType, stack: int, rows: int, columns: int) -> int:
    """The bytes of a stack of matrices in the kernels' layout."""
    blocks = round_up(columns, PACKED_COLUMNS) // PACKED_COLUMNS
    return stack * round_up(rows, PACKED_ROWS) * blocks * quant.packed_bytes
