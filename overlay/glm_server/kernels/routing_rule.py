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
    # If experts are cut up, piece p of expert e is matrix (e * pieces + p) // ranks of one rank.
    pieces: int = 1
    ranks: int = 1
    rank: int = 0

    @property
    def own_pieces(self) -> int:
        """The most that a rank has of one expert."""
        return -(-self.pieces // self.ranks)
