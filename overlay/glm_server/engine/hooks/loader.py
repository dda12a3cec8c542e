"""Gives sglang our own decoder, as the loader of the format that it knows as GGUF."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.runtime_context import get_parallel

from glm_server.base.errors import exit_on_refusal
from glm_server.base.status import report_notice, report_progress
from glm_server.engine.hooks.model_files import glm_model, with_overrides
from glm_server.engine.hooks.sharded_pool import shard_count
from glm_server.engine.model.adapter import ServedDecoder, ServedDraft
from glm_server.engine.model.collectives import TensorParallelRanks, shard_group
from glm_server.engine.model.device_ops import kernels_kind, ops
from glm_server.engine.model.expert_metrics import export_traffic
from glm_server.model.loading import Loader
from glm_server.planning.offload import offloaded_layers
from glm_server.serving.settings import engine_settings

_log = logging.getLogger(__name__)


@exit_on_refusal()
def load_model(
    original: Callable[..., Any], loader: Any, *, model_config: Any, device_config: Any
) -> Any:
    checkpoint = glm_model(model_config.model_path)
    if checkpoint is None:
        return original(loader, model_config=model_config, device_config=device_config)
    checkpoint = replace(
        checkpoint, config=with_overrides(checkpoint.config, model_config.model_override_args)
    )
    parallel, config = get_parallel(), model_config.hf_config
    own_loader = Loader(
        checkpoint,
        ops(),
        torch.empty(0, device=device_config.device).device,
        model_config.dtype,
        max(model_config.context_len, checkpoint.config.max_position_embeddings),
        TensorParallelRanks(parallel.tp_group),
        lambda total: _Progress(total, quiet=parallel.tp_rank > 0).advance,
    )
    if shard_count() > 1:
        own_loader = replace(own_loader, shard_ranks=shard_group(parallel.tp_group, shard_count()))
    if (settings := engine_settings()).expert_slots:
        repacked, size = kernels_kind() == "triton", settings.expert_ram_bytes
        offloaded = list(offloaded_layers(checkpoint, own_loader.ranks.size, repacked, size))
        own_loader = replace(
            own_loader, offloaded_layers=offloaded, expert_slots=settings.expert_slots
        )
    if model_config.is_draft_model:
        return ServedDraft(config, own_loader.next_n())
    if parallel.tp_rank == 0:
        skipped = Counter(checkpoint.skipped.values()).items()
        notes = [f"Skipping {count} tensors: {reason}" for reason, count in skipped]
        for note in f"Index sharing: {checkpoint.sharing}", *notes:
            _log.info(note)
            report_notice(note)
    stage = parallel.pp_group.rank_in_group, parallel.pp_group.world_size
    layers = range(*get_pp_indices(checkpoint.config.num_hidden_layers, *stage))
    decoder = own_loader.decoder(layers)
    if decoder.expert_ram:
        export_traffic(decoder.expert_ram, parallel.tp_rank)
    return ServedDecoder(config, decoder, layers)


class _Progress:
    def __init__(self, total: int, *, quiet: bool) -> None:
        self._total, self._done, self._quiet = total, 0, quiet
        self._started = self._reported = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if not self._quiet and (now - self._reported > 5 or self._done == self._total):
            self._reported = now
            rate = self._done / 1e9 / (now - self._started)
            amount = f"{100 * self._done // self._total}% of this rank's {self._total / 1e9:.2f} GB"
            _log.info(line := f"Loading weights: {amount}, at {rate:.2f} GB/s")
            report_progress(line)
