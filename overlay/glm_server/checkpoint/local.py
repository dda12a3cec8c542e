"""Opens whatever a path names: a GGUF, a shard, or a folder of either format."""

from __future__ import annotations

from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.config import ARCHITECTURE
from glm_server.checkpoint.gguf.model import check_model
from glm_server.checkpoint.gguf.split_files import GgufSet, gguf_names_in, read_set
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.safetensors.folder import CONFIG, is_checkpoint, local_folder
from glm_server.checkpoint.safetensors.headers import SafetensorsSet, read_headers
from glm_server.checkpoint.safetensors.model import check_safetensors

Headers = GgufSet | SafetensorsSet


def open_model(path: Path, index_sharing: str = "auto") -> Checkpoint:
    return servable(read_local(path), index_sharing)


def read_local(path: Path) -> Headers:
    """The headers at `path`. A GGUF may be of any architecture."""
    try:
        names_a_member = path.suffix == ".safetensors" or path.name == CONFIG
        if names_a_member or (path.is_dir() and not gguf_names_in(path)):
            folder = path.parent if names_a_member else path
            if path.exists() and is_checkpoint(it.name for it in folder.iterdir()):
                return read_headers(local_folder(folder))
        return read_set(path)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
        raise Refusal(path, cause, "check the path and its permissions") from None


def foreign_architecture(headers: Headers) -> str | None:
    if not isinstance(headers, GgufSet):
        return None
    found = Metadata(headers.files[0], headers.metadata).text("general.architecture")
    return None if found == ARCHITECTURE else found


def servable(headers: Headers, index_sharing: str = "auto") -> Checkpoint:
    if isinstance(headers, GgufSet):
        return check_model(headers, index_sharing)
    if index_sharing != "auto":
        cause = "applies to GGUF files; this checkpoint states its layout"
        raise Refusal("--index-sharing", cause, "leave it out")
    return check_safetensors(headers)
