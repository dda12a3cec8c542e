"""Writes a GGUF's header, and leaves its weights as a hole in a sparse file."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from glm_server.bench.model.synthetic_gguf import SyntheticGguf, Table


def write_sparse(
    path: Path, keys: Mapping[str, Any], table: Table, tensors_per_shard: int = 0
) -> None:
    writer = gguf.GGUFWriter(path, "glm-dsa", split_max_tensors=tensors_per_shard)
    kinds = gguf.GGUFValueType
    narrow = {
        "split.no": kinds.UINT16,
        "split.count": kinds.UINT16,
        "split.tensors.count": kinds.INT32,
    }
    for key, value in keys.items():
        usual = kinds.UINT32 if type(value) is int else kinds.get_type(value)
        writer.add_key_value(key, value, narrow.get(key, usual))
    for name, (shape, type_name) in table.items():
        quant = gguf.GGMLQuantizationType[type_name]
        stored = gguf.quant_shape_to_byte_shape(shape, quant)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), quant)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, tensors in zip(writer.fout, writer.tensors, strict=True):
        sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
        file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    writer.close()


def write_set(synthetic: SyntheticGguf, folder: Path, longer: Path | None = None) -> Path:
    """One file for each layer, so that a `longer` model's can be linked to. Returns the first."""
    tables = [{}, synthetic.ends(), *map(synthetic.layer, range(synthetic.layers))]
    counts = {"split.count": len(tables), "split.tensors.count": sum(map(len, tables))}
    paths = [folder / f"random-{n:05}-of-{len(tables):05}.gguf" for n in range(1, len(tables) + 1)]
    for index, (path, table) in enumerate(zip(paths, tables, strict=True)):
        if index and longer:
            path.symlink_to(longer.with_name(longer.name.replace("00001", f"{index + 1:05}", 1)))
        else:
            keys = {} if index else synthetic.keys() | synthetic.tokenizer_keys()
            write_sparse(path, keys | counts | {"split.no": index}, table)
    return paths[0]
