"""Hooks our penalties and sampler into sglang's steps, and fails requests whose logits are NaN.

A token that was sampled from NaN is replaced by a marker: the id just past the vocabulary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_spec
from sglang.srt.utils.async_probe import sanitize_nan_logits
from torch import Tensor

from glm_server.base import heartbeat
from glm_server.engine.hooks.sampling.draws import Draws, needs_own_sampler
from glm_server.engine.hooks.sampling.penalties import Penalties, is_penalized
from glm_server.engine.model.adapter import ServedDecoder

_NOT_A_NUMBER = (
    "The model's logits are NaN or infinite. Its file may be damaged, or a kernel faulty: "
    "check the file's hash, and run `glm-server selftest`."
)


class _StepSampling:
    def __init__(self, batch: Any) -> None:
        options = [request.sampling_params for request in batch.reqs]
        penalized = [row for row, it in enumerate(options) if is_penalized(it)]
        drawn = [row for row, it in enumerate(options) if needs_own_sampler(it)]
        self.penalties = Penalties(batch, penalized) if penalized else None
        self.draws = Draws(batch, drawn) if drawn else None
        self._info = batch.sampling_info

    def choose(self, probabilities: Tensor, positions: Tensor) -> Tensor | None:
        """Tokens as [requests, positions], with -1 where sglang chooses. None if it chooses all."""
        if not (self.draws or self._info.is_any_greedy):
            return None
        tokens = torch.full_like(positions, -1, dtype=torch.int64)
        # In a batch that also samples, sglang would break a greedy request's ties at random.
        if self._info.is_any_greedy:
            tokens = probabilities.argmax(2).where(self._info.top_ks[:, None] == 1, -1)
        if self.draws:
            tokens[self.draws.rows] = self.draws.tokens(probabilities, positions)
        return tokens


_verifying: ContextVar[tuple[_StepSampling, Tensor] | None] = ContextVar("verifying", default=None)


@functools.cache
def _uses_own_sampling() -> bool:
    """False if plain `sglang serve` drafts in another way than --mtp.

    sglang's own sampling then stays in place.
    """
    drafting = get_spec().speculative_algorithm, get_spec().speculative_eagle_topk
    return drafting[0] is None or drafting == ("EAGLE", 1)


def disable_penalizers(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """sglang's penalizers lag by a token or more, and forget the output at a retraction."""
    original(*args, **(options | {"penalizers": set()} if _uses_own_sampling() else options))


def prepare_step(
    original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **options: Any
) -> Any:
    """Runs before each forward pass, and attaches our sampling state to the batch."""
    heartbeat.beat()  # a graph's replay runs none of the decoder's Python
    if batch is not None and worker.pp_group.is_last_rank and _uses_own_sampling():
        # Build this now: sglang may delay sampling until it has processed the previous step.
        batch.sampling_info.step = _StepSampling(batch)
    if batch is not None and not isinstance(worker.model_runner.model, ServedDecoder):
        # sglang's own embedding would fail on the NaN marker, which is past the vocabulary.
        batch.input_ids = batch.input_ids.clamp(max=batch.sampling_info.vocab_size - 1)
    return original(worker, batch, *args, **options)


def sample(original: Callable[..., Tensor], runner: Any, output: Any, forward_batch: Any) -> Tensor:
    """Applies the penalties before sglang samples, and marks the tokens that came from NaN."""
    if (step := getattr(forward_batch.sampling_info, "step", None)) is None:
        return original(runner, output, forward_batch)
    logits = output.next_token_logits
    is_finite = logits.sum(1).isfinite()
    if step.penalties:
        step.penalties.apply(logits[:, None], None)
    tokens = original(runner, output, forward_batch)
    if step.penalties:
        step.penalties.count(tokens[:, None], is_finite[:, None])
    return tokens.where(is_finite, logits.shape[1])


def draw(
    original: Callable[..., Any],
    sampler: Any,
    probs: Tensor,
    info: Any,
    positions: Tensor,
    *rest: Any,
) -> Any:
    """Replaces sglang's sampled tokens with ours, in the rows that need our sampler."""
    step = getattr(info, "step", None)
    ours = step.choose(probs[:, None], positions[:, None]) if step else None
    tokens, capture = original(sampler, probs, info, positions, *rest)
    if ours is not None:
        tokens = tokens.where(ours[:, 0] < 0, ours[:, 0].to(tokens.dtype))
    return tokens, capture


def verify(
    original: Callable[..., Any], drafted: Any, batch: Any, output: Any, *args: Any, **options: Any
) -> Any:
    """Does for a step that verifies drafts what `sample` does for an ordinary one."""
    if not _uses_own_sampling() or batch.forward_mode.is_idle():
        return original(drafted, batch, output, *args, **options)
    step, shape = _StepSampling(batch), (-1, drafted.draft_token_num)
    logits = output.next_token_logits.unflatten(0, shape)
    is_finite = logits.sum(2).isfinite().flatten()
    if step.penalties:  # the first candidate is the last accepted token, and has been counted
        step.penalties.apply(logits, drafted.draft_token.view(shape)[:, 1:])
    token = _verifying.set((step, drafted.positions.view(shape)))
    try:
        tokens, lengths, accepted = original(drafted, batch, output, *args, **options)
    finally:
        _verifying.reset(token)
    if step.penalties:
        step.penalties.count(tokens.view(shape), accepted >= 0)
    return tokens.where(is_finite, logits.shape[2]), lengths, accepted


def verifying_softmax(
    original: Callable[..., Tensor], logits: Tensor, temperatures: Tensor
) -> Tensor:
    """Puts all probability on the token that we sampled, so only an equal draft is accepted."""
    # Sanitize again: a verify step applies the grammar's mask after sglang has sanitized the
    # logits, and a grammar can rule out every token.
    sanitize_nan_logits(logits)
    probabilities = original(logits, temperatures=temperatures)
    if verifying := _verifying.get():
        step, positions = verifying
        ours = step.choose(probabilities.unflatten(0, positions.shape), positions)
        if ours is not None:
            ours, ids = ours.view(-1, 1), torch.arange(logits.shape[1], device=logits.device)
            return probabilities.where(ours < 0, (ids == ours).to(probabilities.dtype))
    return probabilities


def score_drafts(
    original: Callable[..., None], batch: Any, output: Any, tokens: Tensor, **options: Any
) -> None:
    """Clamps the NaN marker, which has no logit, before sglang looks up the tokens' logprobs."""
    original(batch, output, tokens.clamp(max=output.next_token_logits.shape[1] - 1), **options)


def fail_on_nan(original: Callable[..., bool], request: Any, *args: Any) -> bool:
    """Fails a request that got the NaN marker. sglang would report an ordinary stop."""
    if is_marked := original(request, *args):
        request.finished_reason = FINISH_ABORT(_NOT_A_NUMBER, HTTPStatus.INTERNAL_SERVER_ERROR)
    return is_marked
