"""How a router's logits become a token's experts."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RoutingRule:
    """Experts lie in equal groups, and a token chooses among those of its best groups."""

    choices: int
    groups: int = 1
    kept_groups: int = 1
    normalized: bool = True  # a token's weights add up to 1
