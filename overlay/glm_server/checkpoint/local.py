"""Opens whatever a path names: a GGUF, a shard, or a folder of either format."""

from __future__ import annotations

from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import ARCHITECTURE
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.model import GgufModel, check_model
from glm_server.checkpoint.safetensors import (
    SafetensorsModel,
    is_checkpoint_folder,
    open_safetensors,
)
from glm_server.checkpoint.split_files import GgufSet, gguf_names_in, read_set

Model = GgufModel | SafetensorsModel


def read_local(path: Path) -> GgufSet | SafetensorsModel:
    """The headers at `path`. A GGUF may be of any architecture."""
    try:
        if path.suffix == ".safetensors" and is_checkpoint_folder(path.parent):
            return open_safetensors(path.parent)
        if path.is_dir() and not gguf_names_in(path) and is_checkpoint_folder(path):
            return open_safetensors(path)
        return read_set(path)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
        raise Refusal(path, cause, "check the path and its permissions") from None


def foreign_architecture(headers: GgufSet | SafetensorsModel) -> str | None:
    if not isinstance(headers, GgufSet):
        return None
    found = Metadata(headers.files[0], headers.metadata).text("general.architecture")
    return None if found == ARCHITECTURE else found


def servable(headers: GgufSet | SafetensorsModel, index_sharing: str = "auto") -> Model:
    if isinstance(headers, GgufSet):
        return check_model(headers, index_sharing)
    if index_sharing != "auto":
        cause = "applies to GGUF files; this checkpoint states its layout"
        raise Refusal("--index-sharing", cause, "leave it out")
    return headers
