"""Writes a full-size GLM-5.2 whose weights are holes in sparse files: 238 GB on 10 MB of disk.

Names, shapes and types are those of unsloth's UD-IQ2_XXS. The vocabulary has the real size.
"""

from __future__ import annotations

import itertools
import math
import resource
import string
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

VOCABULARY, MERGES, BLOCKS, DENSE_BLOCKS = 154_880, 321_649, 79, 3
Table = dict[str, tuple[tuple[int, ...], str]]

_KEYS: dict[str, Any] = {
    "block_count": BLOCKS,
    "nextn_predict_layers": 1,
    "leading_dense_block_count": DENSE_BLOCKS,
    "context_length": 1_048_576,
    "embedding_length": 6144,
    "feed_forward_length": 12288,
    "rope.dimension_count": 64,
    "rope.freq_base": 8e6,
    "attention.head_count": 64,
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.q_lora_rank": 2048,
    "attention.kv_lora_rank": 512,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.indexer.head_count": 32,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 2048,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}
_EVERY_BLOCK: Table = {
    "attn_norm.weight": ((6144,), "F32"),
    "attn_q_a.weight": ((2048, 6144), "Q5_K"),
    "attn_q_a_norm.weight": ((2048,), "F32"),
    "attn_q_b.weight": ((16384, 2048), "Q8_0"),
    "attn_kv_a_mqa.weight": ((576, 6144), "Q8_0"),
    "attn_kv_a_norm.weight": ((512,), "F32"),
    "attn_k_b.weight": ((64, 512, 192), "Q8_0"),
    "attn_v_b.weight": ((64, 256, 512), "Q8_0"),
    "attn_output.weight": ((6144, 16384), "Q5_K"),
    "indexer.attn_q_b.weight": ((4096, 2048), "Q8_0"),
    "indexer.attn_k.weight": ((128, 6144), "Q8_0"),
    "indexer.k_norm.weight": ((128,), "F32"),
    "indexer.k_norm.bias": ((128,), "F32"),
    "indexer.proj.weight": ((32, 6144), "F32"),
    "ffn_norm.weight": ((6144,), "F32"),
}
_DENSE: Table = {
    "ffn_gate.weight": ((12288, 6144), "Q5_K"),
    "ffn_up.weight": ((12288, 6144), "Q5_K"),
    "ffn_down.weight": ((6144, 12288), "Q6_K"),
}
_EXPERTS: Table = {
    "ffn_gate_inp.weight": ((256, 6144), "F32"),
    "exp_probs_b.bias": ((256,), "F32"),
    "ffn_gate_exps.weight": ((256, 2048, 6144), "IQ2_XXS"),
    "ffn_up_exps.weight": ((256, 2048, 6144), "IQ2_XXS"),
    "ffn_down_exps.weight": ((256, 6144, 2048), "IQ3_XXS"),
    "ffn_gate_shexp.weight": ((2048, 6144), "Q5_K"),
    "ffn_up_shexp.weight": ((2048, 6144), "Q5_K"),
    "ffn_down_shexp.weight": ((6144, 2048), "Q6_K"),
}
_NEXTN: Table = {
    "nextn.eh_proj.weight": ((6144, 12288), "Q8_0"),
    **{f"nextn.{norm}.weight": ((6144,), "F32") for norm in ("enorm", "hnorm", "shared_head_norm")},
}
# Where the publisher departed from the types above.
_EXCEPTIONS = {
    "Q6_K": ["8.attn_output", "8.attn_q_a", "8.ffn_gate_shexp", "8.ffn_up_shexp"],
    "Q8_0": ["8.ffn_down_shexp"],
    "IQ2_S": ["8.ffn_gate_exps", "8.ffn_up_exps"],
    "IQ4_XS": [f"{block}.ffn_down_exps" for block in (8, 75, 76, 77)],
    "Q2_K": ["78.ffn_gate_exps", "78.ffn_up_exps"],
    "Q3_K": ["78.ffn_down_exps"],
}


def tensor_table() -> Table:
    table: Table = {
        "token_embd.weight": ((VOCABULARY, 6144), "Q4_K"),
        "output.weight": ((VOCABULARY, 6144), "Q4_K"),
        "output_norm.weight": ((6144,), "F32"),
    }
    for block in range(BLOCKS):
        own = _EVERY_BLOCK | (_DENSE if block < DENSE_BLOCKS else _EXPERTS)
        own |= _NEXTN if block == BLOCKS - 1 else {}
        table |= {f"blk.{block}.{name}": entry for name, entry in own.items()}
    for quant, roles in _EXCEPTIONS.items():
        for name in (f"blk.{role}.weight" for role in roles):
            table[name] = table[name][0], quant
    return table


def _add_vocabulary(writer: Any) -> None:
    control = ["<|endoftext|>", "<|user|>", "<|observation|>"]
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in (1, 2, 3, 4))
    words = map("".join, itertools.chain.from_iterable(spellings))
    tokens = list(itertools.islice(words, VOCABULARY - len(control)))
    pairs = (f"{token[:n]} {token[n:]}" for token in tokens for n in range(1, len(token)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list(tokens + control)
    writer.add_token_types([1] * len(tokens) + [3] * len(control))
    writer.add_token_merges(list(itertools.islice(pairs, MERGES)))
    writer.add_eos_token_id(len(tokens))


def write_hollow(folder: Path, tensors_per_shard: int = 310) -> Path:
    """Returns the first shard."""
    folder.mkdir(parents=True, exist_ok=True)
    # The writer holds every shard open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    writer = gguf.GGUFWriter(folder / "hollow.gguf", "glm-dsa", split_max_tensors=tensors_per_shard)
    for key, value in _KEYS.items():
        writer.add_key_value(f"glm-dsa.{key}", value, gguf.GGUFValueType.get_type(value))
    _add_vocabulary(writer)
    for name, (shape, type_name) in tensor_table().items():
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
    return min(folder.glob("hollow*.gguf"))


if __name__ == "__main__":
    print(write_hollow(Path(sys.argv[1])))
