"""Drafting with the model's own NextN block, through sglang's speculative worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.layernorm.fused_eh_norm import is_supported_fused_eh_norm_hidden_size
from sglang.srt.speculative import eagle_utils
from sglang.srt.utils.async_probe import sanitize_nan_logits
from torch import Tensor

from glm_server.engine.attention import SparseMlaBackend
from glm_server.settings import ATTENTION_BACKEND


class DraftSteps:
    """What sglang expects of a draft's backend: one backend for each step.

    Between steps sglang advances the batch's positions and slots, which is all that differs.
    """

    needs_cpu_seq_lens = True

    def __init__(self, runner: Any, steps: int) -> None:
        self._backend = SparseMlaBackend(runner)
        self.attn_backends = [self._backend] * steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def create_backend(
    stock: Callable[..., Any],
    factory: Any,
    name: str,
    known: dict[str, Any],
    *args: Any,
    **options: Any,
) -> Any:
    def ours() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        if options.get("stamps_children"):  # asked only of a backend for several steps
            return ATTENTION_BACKEND, DraftSteps(runner, factory.speculative_num_steps)
        return ATTENTION_BACKEND, SparseMlaBackend(runner)

    return stock(factory, name, known | {ATTENTION_BACKEND: ours}, *args, **options)


def share_embedding_and_head(stock: Callable[[Any], None], worker: Any) -> None:
    """Stock shares their `.weight`; packed ones have none, so the draft takes the whole modules."""
    target, draft = worker.target_worker.model_runner.model, worker.draft_runner.model
    if not hasattr(target.lm_head, "matrices"):
        return stock(worker)
    draft.model.embed_tokens, draft.lm_head = target.model.embed_tokens, target.lm_head
    return None


def _join_norms(
    stock: Callable[..., Tensor],
    embedded: Tensor,
    hidden: Tensor,
    embedded_weight: Tensor,
    hidden_weight: Tensor,
    epsilon: float,
) -> Tensor:
    """The demo, which `selftest` serves, is too narrow for the CUDA kernel."""
    if is_supported_fused_eh_norm_hidden_size(hidden.shape[1]):
        return stock(embedded, hidden, embedded_weight, hidden_weight, epsilon)
    halves = (embedded, embedded_weight), (hidden, hidden_weight)
    return torch.cat([torch.rms_norm(x, weight.shape, weight, epsilon) for x, weight in halves], 1)


def survive_dead_ends() -> None:
    """A grammar can rule out every token, and a verify step masks after it has sanitized."""
    softmax = eagle_utils.sampling_softmax

    def sanitized(logits: Tensor, temperatures: Tensor) -> Tensor:
        sanitize_nan_logits(logits)
        chances: Tensor = softmax(logits, temperatures=temperatures)
        return chances

    eagle_utils.sampling_softmax = sanitized


_PACKAGE = "sglang.srt.speculative"
WRAPPERS: dict[str, Callable[..., Any]] = {
    "sglang.kernels.ops.layernorm.fused_eh_norm.fused_eh_norm": _join_norms,
    f"{_PACKAGE}.draft_utils.DraftBackendFactory._create_backend": create_backend,
    f"{_PACKAGE}.eagle_worker_v2.EagleDraftWorker.init_lm_head": share_embedding_and_head,
}
