"""Decides which layers run an indexer, and which reuse the last selection."""

from __future__ import annotations

from collections.abc import Iterable

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.config import trunk_layers
from glm_server.checkpoint.metadata import CONVERT_AGAIN, Metadata
from glm_server.checkpoint.model import IndexSharing

_KEY = "attention.indexer.types"
SHARING_CONTEXT = 1_048_576


def decide_sharing(keys: Metadata, tensor_names: Iterable[str], override: str) -> IndexSharing:
    layers = range(trunk_layers(keys))
    blocks = {name.partition(".indexer.")[0] for name in tensor_names if ".indexer." in name}
    stored = [f"blk.{layer}" in blocks for layer in layers]
    if override != "auto":
        runs, rule = _parse_override(override, stored), "--index-sharing"
    elif _KEY in keys:
        runs, rule = [bool(flag) for flag in keys.integers(_KEY, len(layers))], f"the key {_KEY}"
    elif not all(stored):
        runs, rule = stored, "which layers have indexer tensors"
    elif keys.integer("context_length") >= SHARING_CONTEXT:
        # Some GLM-5.2 files copy the indexer's tensors to every layer, so presence proves nothing.
        runs = [layer < 2 or layer % 4 == 2 for layer in layers]
        rule = "the context length, which is GLM-5.2's"
    else:
        runs, rule = stored, "the context length, which is below GLM-5.2's"
    if not runs[0]:
        cause = f"layer 0 has no indexer and no earlier selection to reuse (decided by {rule})"
        raise Refusal(keys.file, cause, CONVERT_AGAIN)
    return IndexSharing(tuple("full" if run else "shared" for run in runs), rule)


def _parse_override(override: str, stored: list[bool]) -> list[bool]:
    pattern = "F" * len(stored) if override == "none" else override.upper()
    subject = f"--index-sharing {override}"
    if len(pattern) != len(stored) or set(pattern) - {"F", "S"} or pattern[0] != "F":
        raise Refusal(
            subject,
            f"not a layout of {len(stored)} layers",
            "give auto, none, or a letter a layer: F runs an indexer, S shares; the first is F",
        )
    for layer, letter in enumerate(pattern):
        if letter == "F" and not stored[layer]:
            raise Refusal(subject, f"layer {layer} has no indexer tensors", "mark that layer S")
    return [letter == "F" for letter in pattern]
