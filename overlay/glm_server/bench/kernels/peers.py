"""Other projects' kernels, where they are installed or their files are given."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glm_server.bench.timing import Call
from glm_server.checkpoint.quant_types import QuantType

SPARSE_MLA = "kernels/ops/attention/dsa/triton_sparse_mla_prefill.py"
_MOST_VECTOR_ROUTES = 65535


@dataclass(frozen=True)
class Peers:
    gguf: Any = None  # has the ggml_* operators
    sparse_mla: Any = None


def find_peers(gguf_library: Path | None, sparse_mla_file: Path | None) -> Peers:
    """`gguf_library` is vllm-gguf-plugin's build of the same kernels, used in sglang's place."""
    gguf: Any = None
    if gguf_library:
        torch.ops.load_library(str(gguf_library))
        gguf = torch.ops._C_gguf
    elif importlib.util.find_spec("sgl_kernel"):
        gguf = importlib.import_module("sgl_kernel")
    if not sparse_mla_file and (sglang := importlib.util.find_spec("sglang")) and sglang.origin:
        sparse_mla_file = Path(sglang.origin).parent / SPARSE_MLA
    return Peers(gguf, _load(sparse_mla_file).sparse_mla_prefill if sparse_mla_file else None)


def _load(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not spec or not spec.loader:
        raise ImportError(f"{file} is not a Python module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_tiled(quant: QuantType) -> bool:
    return quant.name.startswith("Q")


def knows(quant: QuantType) -> bool:
    return quant.name.startswith(("Q", "IQ"))


def gguf_linear(gguf: Any, x: Tensor, blocks: Tensor, quant: QuantType) -> Call:
    """The kernel that sglang picks for this many tokens."""
    rows = len(blocks)
    few = (2, 6) if _is_tiled(quant) else (8, 16)
    if len(x) <= few[rows <= 5120]:
        return lambda: gguf.ggml_mul_mat_vec_a8(blocks, x, quant.id, rows)
    if _is_tiled(quant):
        return lambda: gguf.ggml_mul_mat_a8(blocks, x, quant.id, rows)
    return lambda: x @ gguf.ggml_dequantize(blocks, quant.id, rows, x.shape[1], x.dtype).T


def gguf_experts(
    gguf: Any, x: Tensor, ids: Tensor, layers: list[tuple[Tensor, QuantType]]
) -> Call | None:
    """sglang's two matmuls alone: its sorting, SiLU and weighted sum are not counted."""
    (gate_up, _), (tokens, choices) = layers[0], ids.shape
    hidden = torch.randn(ids.numel(), gate_up.shape[1] // 2, dtype=x.dtype, device=x.device)
    steps = list(zip((x, hidden), layers, (choices, 1), strict=True))
    if tokens > 64 and all(_is_tiled(quant) for _, quant in layers):
        order = _aligned(ids, len(gate_up), gguf.ggml_moe_get_block_size(layers[0][1].id))
        return lambda: [
            gguf.ggml_moe_a8(rows, w, *order, quant.id, w.shape[1], fan, len(rows))
            for rows, (w, quant), fan in steps
        ]
    if ids.numel() > _MOST_VECTOR_ROUTES:
        return None
    return lambda: [
        gguf.ggml_moe_a8_vec(rows, w, ids, fan, quant.id, w.shape[1], len(rows))
        for rows, (w, quant), fan in steps
    ]


def _aligned(ids: Tensor, experts: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Routes sorted by expert and padded to blocks, each block's expert, and the padded length."""
    flat = ids.flatten().long()
    counts = torch.bincount(flat, minlength=experts)
    blocks = (counts + size - 1) // size
    padding = blocks * size - counts
    sorted_ids, order = flat.sort()
    padded = flat.new_full((int(blocks.sum()) * size,), len(flat))
    places = torch.arange(len(flat), device=ids.device) + (padding.cumsum(0) - padding)[sorted_ids]
    padded[places] = order
    return padded.int(), torch.repeat_interleave(blocks).int(), ids.new_tensor([len(padded)])
