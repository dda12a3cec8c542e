"""Drafting with the model's own NextN block, through sglang's speculative worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glm_server.engine.model.adapter import ServedDraft
from glm_server.engine.model.attention import ATTENTION_BACKEND, SparseMlaBackend


class DraftSteps:
    """The list of attention backends, one for each draft step, that sglang expects.

    All steps can use the same backend: they differ only in the batch's positions and slots, which
    sglang advances.
    """

    needs_cpu_seq_lens = True

    def __init__(self, runner: Any, steps: int) -> None:
        self._backend = SparseMlaBackend(runner)
        self.attn_backends = [self._backend] * steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def create_backend(
    original: Callable[..., Any],
    factory: Any,
    name: str,
    known: dict[str, Any],
    *args: Any,
    **options: Any,
) -> Any:
    def ours() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        if options.get("stamps_children"):  # sglang sets this only for a multi-step backend
            return ATTENTION_BACKEND, DraftSteps(runner, factory.speculative_num_steps)
        return ATTENTION_BACKEND, SparseMlaBackend(runner)

    return original(factory, name, known | {ATTENTION_BACKEND: ours}, *args, **options)


def share_embedding_and_head(original: Callable[[Any], None], worker: Any) -> None:
    """sglang shares these with the draft through `.weight`, which our packed matrices lack."""
    if isinstance(draft := worker.draft_runner.model, ServedDraft):
        draft.share_vocabulary(worker.target_worker.model_runner.model)
    else:
        original(worker)
