"""A GLM-5 GGUF, read and checked as a whole."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from glm_server.checkpoint.config import ARCHITECTURE, ModelConfig, check_architecture, read_config
from glm_server.checkpoint.header import TensorInfo
from glm_server.checkpoint.index_sharing import IndexSharing, decide_sharing
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.split_files import GgufSet, read_set
from glm_server.checkpoint.tensor_table import check_tensors
from glm_server.checkpoint.vocabulary import Vocabulary, read_vocabulary


@dataclass(frozen=True, eq=False)
class GgufModel:
    files: tuple[str, ...]
    metadata: Metadata
    config: ModelConfig
    sharing: IndexSharing
    vocabulary: Vocabulary
    tensors: dict[str, TensorInfo]
    skipped: dict[str, str]  # tensor name: reason


def open_model(path: Path, index_sharing: str = "auto") -> GgufModel:
    return check_model(read_set(path), index_sharing)


def check_model(gguf: GgufSet, index_sharing: str = "auto") -> GgufModel:
    metadata = Metadata(gguf.files[0], gguf.metadata)
    check_architecture(metadata)
    keys = metadata.under(ARCHITECTURE)
    vocabulary = read_vocabulary(metadata)
    sharing = decide_sharing(keys, gguf.tensors, index_sharing)
    config = read_config(
        keys,
        vocab_size=len(vocabulary.tokens),
        tied="output.weight" not in gguf.tensors,
        indexer_types=sharing.types,
    )
    skipped = check_tensors(gguf, config)
    return GgufModel(gguf.files, metadata, config, sharing, vocabulary, gguf.tensors, skipped)
