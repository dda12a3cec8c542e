"""The layout of the KV cache, which sglang allocates in two parts.

Attention: [slots, 576] in the model's dtype, or uint8 [slots, 656]: 512 e4m3 values, one fp32
scale for each 128 of them, then the 64 rope values in bf16.

Indexer: uint8 [pages, 64 * 132]: 64 keys of 128 e4m3 values, then one fp32 scale a key.
For exact comparison it may be fp32 [pages, 64 * 128].

With N shards, the attention part is divided among N ranks. The token at place p of its page belongs
to shard p % N, so it keeps its owner when a page moves, and takes row p // N of that shard's page.
"""

from glm_server.checkpoint.dimensions import INDEX_DIM, LATENT, ROPE

FP8_GROUP = 128
FP8_ROPE_START = LATENT + 4 * LATENT // FP8_GROUP
FP8_ROW_BYTES = FP8_ROPE_START + 2 * ROPE
FP8_MAX = 448.0
FP8_MIN_PEAK = 1e-10  # keeps the scale of a row of zeros above zero

PAGE = 64  # tokens
# A pool needs this much more than a context, or sglang never admits the longest prompts.
SPARE_TOKENS = 2 * PAGE
INDEX_KEY_BYTES = INDEX_DIM + 4
INDEX_PAGE_BYTES = PAGE * INDEX_KEY_BYTES


def shard_page(shards: int) -> int:
    """The rows that one shard keeps for each page."""
    return -(-PAGE // shards)


def latent_bytes(item_bytes: int, *, fp8: bool = False) -> int:
    """The bytes of one token in one layer's attention cache."""
    return FP8_ROW_BYTES if fp8 else (LATENT + ROPE) * item_bytes


def index_key_bytes(*, exact: bool = False) -> int:
    """The bytes of one token's index key, in one layer that runs an indexer."""
    return 4 * INDEX_DIM if exact else INDEX_KEY_BYTES
