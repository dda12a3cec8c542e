"""The f16 cache of a GGUF whose architecture we do not serve."""

from __future__ import annotations

from dataclasses import dataclass

from glm_server.checkpoint.gguf.config import trunk_layers
from glm_server.checkpoint.metadata import Metadata

# With any of these, some layers keep less than a row for every token.
_KEEPS_LESS = ("attention.sliding_window", "ssm.state_size", "attention.shared_kv_layers")


@dataclass(frozen=True)
class ForeignCache:
    architecture: str
    context: int
    bytes_per_token: int
    is_upper_bound: bool


def foreign_cache(metadata: Metadata, context: int | None) -> ForeignCache:
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    layers = trunk_layers(keys)
    context = context or keys.integer("context_length", most=1 << 32)

    def per_layer(key: str, default: list[int]) -> list[int]:
        if key not in keys:
            return default
        if isinstance(keys.get(key), tuple):
            return list(keys.integers(key, keys.integer("block_count"))[:layers])
        return [keys.integer(key, least=0)] * layers

    heads = per_layer("attention.head_count", [0] * layers)
    kv_heads = per_layer("attention.head_count_kv", heads)
    if not any(kv_heads):
        return ForeignCache(
            architecture, context, 4 * layers * keys.integer("embedding_length"), True
        )

    def lengths(key: str) -> list[int]:
        if key in keys:
            return per_layer(key, [])
        return [keys.integer("embedding_length") // max(count, 1) for count in heads]

    # Where a latent is cached, the value is a view of the key's row.
    is_latent = "attention.key_length_mla" in keys
    values = [0] * layers if is_latent else lengths("attention.value_length")
    rows = zip(kv_heads, lengths("attention.key_length"), values, strict=True)
    is_upper_bound = (
        any(key in keys for key in _KEEPS_LESS)
        or "attention.head_count_kv" not in keys
        or not any(heads)
    )
    size = 2 * sum(count * (key + value) for count, key, value in rows)
    return ForeignCache(architecture, context, size, is_upper_bound)
