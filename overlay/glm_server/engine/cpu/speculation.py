"""torch implementations of the ops that sglang's speculative worker has only for GPUs.

Each draft step proposes one token, so a request's drafts form a chain, not a tree.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def verify_slots(
    *,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    draft_token_num: int,
    **_: Any,
) -> Tensor:
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def build_chain(
    _parents: Tensor,
    _scores: Tensor,
    lengths: Tensor,
    _mask: Tensor,
    positions: Tensor,
    indexes: Tensor,
    successors: Tensor,
    *_: Any,
) -> None:
    """Fills sglang's tree tensors for a chain. Grammars follow `successors` to mask each draft."""
    width = indexes.shape[1]
    indexes.copy_(torch.arange(indexes.numel()).view_as(indexes))
    successors[:, :-1] = torch.arange(1, width)
    positions.copy_((lengths[:, None] + torch.arange(width)).flatten())


def verify_chain(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    target_predict: Tensor,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    correct = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(candidates.shape[1]) <= correct[:, None]
    predicts.copy_(target_predict.flatten())
    accept_index.copy_(torch.arange(candidates.numel()).view_as(candidates).where(kept, -1))
    accept_token_num.copy_(correct)
    return predicts, accept_index, accept_token_num


def sample_chain(*, target_probs: Tensor, **arguments: Any) -> None:
    """Samples the target at every position, and keeps drafts while they equal those samples."""
    samples = torch.multinomial(target_probs.flatten(0, 1), 1).view(target_probs.shape[:2])
    verify_chain(target_predict=samples, **arguments)


def softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits.float() / temperatures).softmax(-1)


def _keep(chances: Tensor, is_kept: Callable[[Tensor], Tensor]) -> Tensor:
    ordered, order = chances.sort(descending=True)
    kept = torch.zeros_like(chances).scatter(1, order, ordered * is_kept(ordered))
    return kept / kept.sum(1, keepdim=True)


def top_k(chances: Tensor, k: Tensor) -> Tensor:
    return _keep(chances, lambda ordered: torch.arange(ordered.shape[1]) < k[:, None])


def top_p(chances: Tensor, p: Tensor) -> Tensor:
    return _keep(chances, lambda ordered: ordered.cumsum(1) - ordered <= p[:, None])
