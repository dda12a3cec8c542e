"""Finds the shards of a split GGUF, and joins their headers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.header import Header, read_header
from glm_server.checkpoint.gguf.parts import refuse_parts
from glm_server.checkpoint.tensors import TensorInfo

_SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I
)
_ONE_DOWNLOAD = "download all shards of one quant, at one revision, into a folder of their own"


@dataclass(frozen=True)
class GgufSet:
    files: tuple[str, ...]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shard_names(name: str) -> list[str]:
    """The names of the set that `name` belongs to, in order."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [
        f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}"
        for number in range(1, int(match["count"]) + 1)
    ]


def first_shards(names: Iterable[str]) -> list[str]:
    """One name for each model among `names`."""
    return sorted(
        {_SHARD_NAME.sub(r"\g<stem>-00001-of-\g<count>\g<suffix>", name) for name in names}
    )


def gguf_names_in(folder: Path) -> list[str]:
    # Skip dot files: they are macOS's resource forks, or a downloader's temporary files.
    return [path.name for path in folder.glob("[!.]*") if is_gguf_name(path.name)]


def read_set(model: Path) -> GgufSet:
    """Read a GGUF file, the set that it is a shard of, or the one model in a folder."""
    # Not resolved: in a Hugging Face cache, only the symlinks carry the shards' names.
    path = model.absolute()
    if not (gguf_names_in(path) if path.is_dir() else is_gguf_name(path.name) and path.exists()):
        refuse_parts(path)
    if path.is_dir():
        path = _only_model_in(path)
    paths = [path.with_name(name) for name in shard_names(path.name)]
    missing = [shard for shard in paths if not shard.is_file()]
    if len(missing) == len(paths) and not model.is_dir():
        cause = "a broken link" if path.is_symlink() else "no such file"
        raise Refusal(path, cause, "give a GGUF file, one of its shards, or their folder")
    if missing:
        raise Refusal(
            missing[0],
            f"this shard is missing ({len(missing)} of {len(paths)} are)",
            "finish the download; all shards must be in one folder",
        )
    return join_headers([read_header(shard) for shard in paths])


def _only_model_in(folder: Path) -> Path:
    models = first_shards(gguf_names_in(folder))
    if len(models) == 1:
        return folder / models[0]
    if models:
        raise Refusal(folder, f"holds several models: {', '.join(models)}", "name one of them")
    below = sorted(child.name for child in folder.glob("*/") if gguf_names_in(child))
    remedy = f"name one of its folders: {', '.join(below)}" if below else "check the path"
    raise Refusal(folder, "holds no .gguf file", remedy)


def join_headers(headers: Sequence[Header]) -> GgufSet:
    first = headers[0]
    tensors: dict[str, TensorInfo] = {}
    for number, header in enumerate(headers):
        _check_membership(header, number, first, len(headers))
        for tensor in header.tensors:
            if tensor.name in tensors:
                cause = f"tensor {tensor.name} is also in {Path(tensors[tensor.name].file).name}"
                raise Refusal(header.file, cause, _ONE_DOWNLOAD)
            tensors[tensor.name] = tensor
    stated = first.metadata.get("split.tensors.count", len(tensors))
    if stated != len(tensors):
        cause = f"states {stated} tensors and its shards hold {len(tensors)}: a mixed set"
        raise Refusal(first.file, cause, _ONE_DOWNLOAD)
    return GgufSet(tuple(header.file for header in headers), first.metadata, tensors)


def _check_membership(header: Header, number: int, first: Header, count: int) -> None:
    # A merged file keeps its split keys, with a count of 0.
    stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if count == 1 and stated[1] != 1:
        raise Refusal(
            header.file,
            f"one of {stated[1]} shards, under a name that does not lead to the others",
            "restore the names NAME-00001-of-0000N.gguf, or give the link that has such a name",
        )
    if stated != (number, count):
        cause = f"named as shard {number + 1} of {count}, but its header disagrees"
        raise Refusal(header.file, cause, _ONE_DOWNLOAD)
    for key in ("split.tensors.count", "general.architecture", "general.name", "general.uuid"):
        if key in header.metadata and header.metadata[key] != first.metadata.get(key):
            cause = f"a shard of a different model than {Path(first.file).name}: {key} differs"
            raise Refusal(header.file, cause, _ONE_DOWNLOAD)
