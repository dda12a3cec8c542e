"""The choice of each token's experts."""

from __future__ import annotations

import torch
from torch import Tensor

from glm_server.kernels.routing_rule import RoutingRule


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    chances = logits.sigmoid()
    merits = chances + bias
    if rule.kept_groups < rule.groups:
        grouped = merits.unflatten(1, (rule.groups, -1))
        dropped = _best_first(grouped.topk(2).values.sum(2))[:, rule.kept_groups :]
        grouped[torch.arange(len(logits))[:, None], dropped] = -torch.inf
    ids = _best_first(merits)[:, : rule.choices]
    weights = chances.gather(1, ids)
    if rule.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    first = (ids * rule.pieces + rule.ranks - 1 - rule.rank) // rule.ranks
    own = first[..., None] + torch.arange(rule.own_pieces, device=ids.device)
    is_its = (own * rule.ranks + rule.rank) // rule.pieces == ids[..., None]
    return own.where(is_its, -1).flatten(1).int(), weights.repeat_interleave(rule.own_pieces, 1)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
