"""Writes a full-size GLM-5.2 whose weights are holes in sparse files: 238 GB on 10 MB of disk.

Names, shapes and types are those of unsloth's UD-IQ2_XXS. The vocabulary has the real size.
"""

from __future__ import annotations

import resource
import sys
from pathlib import Path

from glm_server.bench.model.sparse_file import write_sparse
from glm_server.bench.model.synthetic_gguf import SyntheticGguf, Table
from glm_server.checkpoint.full_size import HIDDEN

_GLM = SyntheticGguf()
NEXTN: Table = {
    "nextn.eh_proj.weight": ((HIDDEN, 2 * HIDDEN), "Q8_0"),
    **{
        f"nextn.{norm}.weight": ((HIDDEN,), "F32")
        for norm in ("enorm", "hnorm", "shared_head_norm")
    },
}
# Where the publisher departed from `SyntheticGguf`'s types.
_EXCEPTIONS = {
    "Q6_K": ["8.attn_output", "8.attn_q_a", "8.ffn_gate_shexp", "8.ffn_up_shexp"],
    "Q8_0": ["8.ffn_down_shexp"],
    "IQ2_S": ["8.ffn_gate_exps", "8.ffn_up_exps"],
    "IQ4_XS": [f"{block}.ffn_down_exps" for block in (8, 75, 76, 77)],
    "Q2_K": ["78.ffn_gate_exps", "78.ffn_up_exps"],
    "Q3_K": ["78.ffn_down_exps"],
}


def tensor_table() -> Table:
    table = _GLM.ends()
    for block in range(_GLM.layers + 1):
        table |= _GLM.layer(block)
    table |= {f"blk.{_GLM.layers}.{name}": entry for name, entry in NEXTN.items()}
    for quant, roles in _EXCEPTIONS.items():
        for name in (f"blk.{role}.weight" for role in roles):
            table[name] = table[name][0], quant
    return table


def write_hollow(folder: Path, tensors_per_shard: int = 310) -> Path:
    """Returns the first shard."""
    folder.mkdir(parents=True, exist_ok=True)
    # The writer holds every shard open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    keys = _GLM.keys() | {"glm-dsa.block_count": _GLM.layers + 1, "glm-dsa.nextn_predict_layers": 1}
    del keys["glm-dsa.attention.indexer.types"]  # the published files lack it
    keys |= _GLM.tokenizer_keys()
    write_sparse(folder / "hollow.gguf", keys, tensor_table(), tensors_per_shard)
    return min(folder.glob("hollow*.gguf"))


if __name__ == "__main__":
    print(write_hollow(Path(sys.argv[1])))
