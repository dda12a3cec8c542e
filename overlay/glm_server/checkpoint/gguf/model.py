"""A GLM-5 GGUF, checked as a whole."""

from __future__ import annotations

from glm_server.checkpoint.gguf.config import ARCHITECTURE, check_architecture, read_config
from glm_server.checkpoint.gguf.index_sharing import decide_sharing
from glm_server.checkpoint.gguf.split_files import GgufSet
from glm_server.checkpoint.gguf.vocabulary import read_vocabulary
from glm_server.checkpoint.metadata import CONVERT_AGAIN, Metadata
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.tensor_table import TensorCheck


def check_model(gguf: GgufSet, index_sharing: str = "auto") -> Checkpoint:
    metadata = Metadata(first := gguf.files[0], gguf.metadata)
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
    check = TensorCheck(first, gguf.tensors, config, CONVERT_AGAIN)
    skipped, fault = check.skipped(), check.nextn_fault()
    return Checkpoint(first, gguf.files, config, sharing, vocabulary, gguf.tensors, skipped, fault)
