"""Builds sglang's own model class, and fills it from a GGUF."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.model_loader.loader import _initialize_model
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel
from torch import nn

from glm_server.engine.device_ops import ops
from glm_server.engine.gguf_files import glm_model
from glm_server.engine.matrices import read_matrices
from glm_server.kernels.ops import PackedMatrix
from glm_server.planning.placement import Placement, Storage, place, place_draft
from glm_server.status import report_progress

_log = logging.getLogger(__name__)


def load_model(
    stock: Callable[..., Any], loader: Any, *, model_config: Any, device_config: Any
) -> Any:
    gguf = glm_model(model_config.model_path)
    if gguf is None:
        return stock(loader, model_config=model_config, device_config=device_config)
    # Imports the model's module, which only the schedulers need.
    from glm_server.engine.quantization import PackedConfig, PackedLinear, fuse_feed_forwards

    device = torch.device(device_config.device)
    with set_default_torch_dtype(model_config.dtype), device:
        model = _initialize_model(model_config, loader.load_config, PackedConfig())
    embedding, parallel = model.model.embed_tokens, get_parallel()
    if model_config.is_draft_model:
        model.model.embed_tokens = model.lm_head = None  # it gets the target's
        placements = place_draft(gguf, parallel.tp_size, parallel.tp_rank)
    else:
        layers = range(model.start_layer, model.end_layer)
        placements = place(gguf, parallel.tp_size, parallel.tp_rank, layers)
        if parallel.tp_rank == 0:
            _log.info("Index sharing: %s", gguf.sharing)
            for reason, count in Counter(gguf.skipped.values()).items():
                _log.info("Skipping %d tensors: %s", count, reason)
    if hasattr(embedding, "weight"):
        # The model builds its embedding without the quant config.
        rows, columns = embedding.weight.shape
        del embedding.weight
        embedding.quant_method = PackedLinear()
        embedding.quant_method.create_weights(
            embedding, columns, [rows], columns, rows, model_config.dtype
        )
    _fill(model, placements, device, model_config.dtype)
    fuse_feed_forwards(model)
    return model.eval()


@torch.no_grad()
def _fill(
    model: Any, placements: list[Placement], device: torch.device, dtype: torch.dtype
) -> None:
    _check_coverage(model, placements)
    progress = _Progress(placements, quiet=get_parallel().tp_rank > 0)
    for placement, matrices in read_matrices(placements, ops(), device, progress.advance):
        if placement.storage is Storage.PACKED:
            _attach(model.get_submodule(placement.target), placement, matrices)
        elif placement.storage is Storage.ABSORBED:
            _absorb(model.get_submodule(placement.target), matrices, dtype)
        else:
            parameter = model.get_parameter(placement.target)
            expected = torch.float32 if placement.storage is Storage.FLOAT32 else dtype
            _require(placement, parameter.dtype, expected)
            parameter.copy_(ops().dequantize(matrices[0], torch.float32).reshape(parameter.shape))


def _check_coverage(model: nn.Module, placements: Sequence[Placement]) -> None:
    wanted = Counter(name for name, _ in model.named_parameters())
    wanted.update(name for name, module in model.named_modules() if hasattr(module, "matrix_shape"))
    placed = Counter(
        f"{p.target}.kv_b_proj" if p.storage is Storage.ABSORBED else p.target for p in placements
    )
    if placed != wanted:
        raise RuntimeError(
            f"sglang's model and the placement disagree. Never loaded: {sorted(wanted - placed)}; "
            f"with no place, or loaded twice: {sorted(placed - wanted)}"
        )


def _require(placement: Placement, built: object, placed: object) -> None:
    if built != placed:
        raise RuntimeError(
            f"sglang built {placement.target} as {built}, and the file gives {placed}"
        )


def _attach(layer: Any, placement: Placement, matrices: tuple[PackedMatrix, ...]) -> None:
    rows = sum(matrix.rows for matrix in matrices)
    _require(placement, layer.matrix_shape, (matrices[0].stack, rows, matrices[0].columns))
    layer.matrices = matrices


def _absorb(attention: Any, matrices: tuple[PackedMatrix, ...], dtype: torch.dtype) -> None:
    """Attention runs on latents: keys expand on the query's side, values on the output's."""
    heads, latent = attention.num_local_heads, attention.kv_lora_rank
    key_size, value_size = attention.qk_nope_head_dim, attention.v_head_dim
    dense = [ops().dequantize(matrix, torch.float32).to(dtype) for matrix in matrices]
    if len(dense) == 1:
        keys, values = dense[0].reshape(heads, -1, latent).split([key_size, value_size], dim=1)
    else:
        keys = dense[0].reshape(heads, latent, key_size).mT
        values = dense[1].reshape(heads, value_size, latent)
    # The memory order that sglang's own loader leaves.
    attention.w_kc = keys.mT.clone(memory_format=torch.contiguous_format).mT
    attention.w_vc = values.clone(memory_format=torch.contiguous_format).mT


class _Progress:
    def __init__(self, placements: Sequence[Placement], *, quiet: bool) -> None:
        self._total = sum(part.file_bytes for placement in placements for part in placement.slices)
        self._done, self._quiet = 0, quiet
        self._started = self._reported = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if not self._quiet and (now - self._reported > 5 or self._done == self._total):
            self._reported = now
            rate = self._done / 1e9 / (now - self._started)
            share = f"{100 * self._done // self._total}% of this rank's {self._total / 1e9:.2f} GB"
            _log.info(line := f"Loading weights: {share}, at {rate:.2f} GB/s")
            report_progress(line)
