"""Reads and joins the headers of a checkpoint's shards.

The `safetensors` package opens only whole local files, and does not say where a tensor starts.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.safetensors.config import read_config
from glm_server.checkpoint.safetensors.folder import CONFIG, CSF_CONTRACT, INDEX, Folder
from glm_server.checkpoint.safetensors.unsupported import check_method, unsupported
from glm_server.checkpoint.tensors import DOWNLOAD_AGAIN, MAX_HEADER_BYTES, StoredTensor


@dataclass(frozen=True)
class SafetensorsSet:
    folder: Folder
    stated: Metadata  # config.json
    config: ModelConfig
    files: tuple[str, ...]
    tensors: dict[str, StoredTensor]


def read_headers(folder: Folder, map_files: Callable[..., Iterable] = map) -> SafetensorsSet:
    if CSF_CONTRACT in folder.sizes and CONFIG not in folder.sizes:
        raise unsupported(folder.name, "CSF")
    stated = Metadata(folder.path_of(CONFIG), folder.json(CONFIG), remedy=DOWNLOAD_AGAIN)
    with folder.parsing(CONFIG):
        config = read_config(stated)
        check_method(folder.name, stated.values)
    index = _index(folder)
    names = sorted({*index.values()} or (it for it in folder.sizes if it.endswith(".safetensors")))
    tensors: dict[str, StoredTensor] = {}
    for name, found in zip(names, map_files(partial(_header, folder), names), strict=True):
        for key, tensor in found.items():
            if index.get(key, name) != name:  # a stale copy, as when a layer was grafted on later
                continue
            if key in tensors:
                cause = f"tensor {key} is also in {tensors[key].file}"
                raise Refusal(tensor.file, cause, "keep each checkpoint in a folder of its own")
            tensors[key] = tensor
    for key in index.keys() - tensors.keys():
        raise Refusal(folder.path_of(index[key]), f"the tensor {key} is missing", DOWNLOAD_AGAIN)
    return SafetensorsSet(folder, stated, config, tuple(map(folder.path_of, names)), tensors)


def _index(folder: Folder) -> dict[str, str]:
    """Each tensor's file. A checkpoint of one file needs no index."""
    if INDEX not in folder.sizes:
        return {}
    with folder.parsing(INDEX):
        index = {**folder.json(INDEX)["weight_map"]}
        paths = {it: PurePosixPath(it) for it in set(index.values())}
    for path in paths.values():
        if path.is_absolute() or ".." in path.parts:
            cause = f"names {str(path)!r}, which is outside the checkpoint's folder"
            raise Refusal(folder.path_of(INDEX), cause, "use a checkpoint that holds all its files")
    names = {it: str(path) for it, path in paths.items()}
    return {key: names[it] for key, it in index.items()}


def _header(folder: Folder, name: str) -> dict[str, StoredTensor]:
    size, file, stamp = folder.require(name), folder.path_of(name), folder.stamp(name)
    length = int.from_bytes(folder.read(name, 0, min(size, 8)), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise Refusal(file, "truncated, or not a safetensors file", DOWNLOAD_AGAIN)
    tensors, start, end = {}, 8 + length, 0
    with folder.parsing(name):
        entries = json.loads(folder.read(name, 8, length))
        entries.pop("__metadata__", None)
        for key, entry in entries.items():
            (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
            if not all(type(it) is int and it >= 0 for it in (first, last - first, *shape)):
                raise ValueError(f"the sizes of {key}")
            tensors[key] = StoredTensor(
                str(entry["dtype"]), shape, file, start + first, last - first, stamp
            )
            end = max(end, start + last)
    if end > size:
        cause = f"truncated: it has {size:,} bytes and its tensors need {end:,}"
        raise Refusal(file, cause, DOWNLOAD_AGAIN)
    return tensors
