"""One description of a model, whichever format it was read from."""

from __future__ import annotations

from dataclasses import dataclass

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.tensors import TensorInfo
from glm_server.checkpoint.vocabulary import Vocabulary


@dataclass(frozen=True)
class IndexSharing:
    types: tuple[str, ...]  # "full" or "shared", for each layer
    rule: str

    def __str__(self) -> str:
        full = self.types.count("full")
        return f"{full} of {len(self.types)} layers run an indexer (decided by {self.rule})"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: str  # the file that opens it: a GGUF's first shard, or a folder's config.json
    files: tuple[str, ...]  # those that hold weights
    config: ModelConfig
    sharing: IndexSharing
    vocabulary: Vocabulary
    tensors: dict[str, TensorInfo]  # under a GGUF's names
    skipped: dict[str, str]  # tensor name: reason
    # Only --mtp uses the NextN block, so a faulty one must not stop other starts.
    nextn_fault: Refusal | None
