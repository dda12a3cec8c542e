"""A GLM-5 safetensors checkpoint (BF16, FP8, NVFP4). sglang loads it; we only check and size it."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glm_server.base.errors import Refusal
from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.header import DOWNLOAD_AGAIN, MAX_HEADER_BYTES
from glm_server.checkpoint.index_sharing import IndexSharing

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)

Reader = Callable[[str, int, int], bytes]  # a file's name, an offset, a count


@dataclass(frozen=True)
class StoredTensor:
    type: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, eq=False)
class SafetensorsModel:
    folder: str
    files: tuple[str, ...]
    config: ModelConfig
    sharing: IndexSharing
    tensors: dict[str, StoredTensor]

    @functools.cached_property
    def by_layer(self) -> dict[int, list[tuple[str, StoredTensor]]]:
        """Each layer's tensors.

        The embedding goes with the first layer, and the output norm and the head with the last.
        """
        layers = defaultdict(list)
        for name, tensor in self.tensors.items():
            outer = 0 if "embed_tokens" in name else self.config.num_hidden_layers - 1
            match = re.match(r"model\.layers\.([0-9]+)\.", name)
            layers[int(match[1]) if match else outer].append((name, tensor))
        return layers


def is_checkpoint_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob("*.safetensors"))


def open_safetensors(folder: Path) -> SafetensorsModel:
    def read(name: str, offset: int, count: int) -> bytes:
        try:
            with (folder / name).open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
            raise Refusal(folder / name, cause, "check its permissions") from None

    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    return parse_safetensors(str(folder.absolute()), sizes, read)


def parse_safetensors(
    folder: str,
    sizes: Mapping[str, int],
    read: Reader,
    map_files: Callable[..., Any] = map,
) -> SafetensorsModel:
    def parsed(name: str, parse: Callable[[], Any]) -> Any:
        if name not in sizes:
            raise Refusal(f"{folder}/{name}", "this file is missing", "finish the download")
        try:
            return parse()
        except _MALFORMED as error:
            cause = f"malformed ({type(error).__name__}: {str(error)[:80]})"
            raise Refusal(f"{folder}/{name}", cause, DOWNLOAD_AGAIN) from None

    def whole(name: str) -> Any:
        return json.loads(read(name, 0, sizes[name]))

    def tensors_of(name: str) -> Any:
        return parsed(name, lambda: _tensors(folder, name, sizes[name], read))

    config = parsed(CONFIG, lambda: _config(folder, whole(CONFIG)))
    names = sorted(name for name in sizes if name.endswith(".safetensors"))
    if INDEX in sizes:
        names = parsed(INDEX, lambda: sorted(set(whole(INDEX)["weight_map"].values())))
    tensors = {key: value for part in map_files(tensors_of, names) for key, value in part.items()}
    sharing = IndexSharing(config.indexer_types, CONFIG)
    return SafetensorsModel(folder, tuple(f"{folder}/{n}" for n in names), config, sharing, tensors)


def _config(folder: str, stored: dict[str, Any]) -> ModelConfig:
    if (found := stored.get("model_type")) != "glm_moe_dsa":
        cause = f"its model_type is {found!r}; only 'glm_moe_dsa' (GLM-5 to 5.3) is served"
        raise Refusal(
            folder, cause, "use a GLM-5 checkpoint, or serve this one with `sglang serve`"
        )
    defaults = {"num_nextn_predict_layers": 0, "tie_word_embeddings": False}
    derived = {
        "rope_theta": (stored.get("rope_parameters") or stored)["rope_theta"],
        "indexer_types": tuple(stored.get("indexer_types") or _indexer_types(stored)),
    }
    values: dict[str, Any] = defaults | stored | derived
    return ModelConfig(**{f.name: values[f.name] for f in dataclasses.fields(ModelConfig)})


def _indexer_types(stored: dict[str, Any]) -> list[str]:
    every, offset = stored.get("index_topk_freq") or 1, stored.get("index_skip_topk_offset", 2)
    layers = range(stored["num_hidden_layers"])
    by_rule = ["S" if max(layer - offset + 1, 0) % every else "F" for layer in layers]
    pattern = stored.get("index_topk_pattern") or by_rule
    return ["full" if kind in ("F", "full") else "shared" for kind in pattern]


def _tensors(folder: str, name: str, size: int, read: Reader) -> dict[str, StoredTensor]:
    length = int.from_bytes(read(name, 0, min(size, 8)), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise Refusal(f"{folder}/{name}", "truncated, or not a safetensors file", DOWNLOAD_AGAIN)
    entries = json.loads(read(name, 8, length))
    entries.pop("__metadata__", None)
    end = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    if end > size:
        cause = f"truncated: it has {size:,} bytes and its tensors need {end:,}"
        raise Refusal(f"{folder}/{name}", cause, DOWNLOAD_AGAIN)
    return {
        key: StoredTensor(
            e["dtype"], tuple(e["shape"]), e["data_offsets"][1] - e["data_offsets"][0]
        )
        for key, e in entries.items()
    }
