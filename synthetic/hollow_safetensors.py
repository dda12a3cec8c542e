"""Writes a full-size GLM-5.2 as nvidia's NVFP4 has it, with holes for weights: 465 GB on 50 MB."""

from __future__ import annotations

import json
import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from glm_server.bench.model.synthetic_gguf import SyntheticGguf, Table
from glm_server.checkpoint.gguf.config import ARCHITECTURE, read_config
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.safetensors.names import name_in_file
from glm_server.checkpoint.vocabulary import STOP_TOKENS
from synthetic.hollow import NEXTN

_GLM = SyntheticGguf("NVFP4")
_ITEM_BYTES = {"F32": 4, "BF16": 2, "U8": 1, "F8_E4M3": 1}
Entry = tuple[str, str, tuple[int, ...]]


def _entries(table: Table, is_quantized: bool) -> Iterator[Entry]:
    for name, (shape, _) in table.items():
        if name.endswith((".scale", "attn_v_b.weight")):
            continue
        own = name_in_file(name)
        if "attn_k_b" in name:
            yield own, "BF16", (shape[0] * (shape[2] + 256), shape[1])
        elif "_exps" not in name:
            yield own, "F32" if "exp_probs" in name else "BF16", shape
        else:
            for number in range(shape[0]):
                yield from _expert(
                    own.replace(".N.", f".{number}."), shape[1], shape[2], is_quantized
                )


def _expert(name: str, rows: int, columns: int, is_quantized: bool) -> list[Entry]:
    if not is_quantized:
        return [(name, "BF16", (rows, columns))]
    return [
        (name, "U8", (rows, columns // 2)),
        (f"{name}_scale", "F8_E4M3", (rows, columns // 16)),
        (f"{name}_scale_2", "F32", ()),
        (name.replace("weight", "input_scale"), "F32", ()),
    ]


def _write_shard(path: Path, entries: list[Entry]) -> None:
    header, end = {}, 0
    for name, kind, shape in entries:
        start, end = end, end + math.prod(shape) * _ITEM_BYTES[kind]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def _tokenizer() -> Tokenizer:
    """Of the real size, and with the hollow GGUF's tokens."""
    tokens = _GLM.tokenizer_keys()["tokenizer.ggml.tokens"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(STOP_TOKENS))
    return tokenizer


def write_hollow_nvfp4(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    layers = range(_GLM.layers + 1)
    runs = [_GLM.runs_indexer(n) for n in layers[:-1]] + [True]
    tables = [
        {name: it for name, it in _GLM.layer(n).items() if runs[n] or ".indexer." not in name}
        for n in layers
    ]
    tables[-1] |= {f"blk.{_GLM.layers}.{name}": it for name, it in NEXTN.items()}
    index: dict[str, str] = {}
    for number, table in enumerate([_GLM.ends(), *tables], 1):
        file = f"model-{number:05}-of-{len(tables) + 1:05}.safetensors"
        _write_shard(folder / file, entries := list(_entries(table, table is not tables[-1])))
        index |= dict.fromkeys((name for name, _, _ in entries), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = read_config(
        Metadata("", _GLM.keys()).under(ARCHITECTURE),
        vocab_size=_GLM.vocabulary,
        tied=False,
        indexer_types=tuple("full" if it else "shared" for it in runs[:-1]),
    )
    stated = replace(config, num_nextn_predict_layers=1).as_transformers()
    stated["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps(stated))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


if __name__ == "__main__":
    print(write_hollow_nvfp4(Path(sys.argv[1])))
