"""A layer's weights on one rank. `planning.placement` names the same fields."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from glm_server.kernels.matrix import FeedForward, PackedMatrix


@dataclass(frozen=True)
class AttentionWeights:
    norm: Tensor
    q_a: PackedMatrix
    kv_a: PackedMatrix
    q_a_norm: Tensor
    kv_a_norm: Tensor
    q_b: PackedMatrix
    k_b: PackedMatrix  # a matrix for each head, as is v_b
    v_b: PackedMatrix
    output: PackedMatrix


@dataclass(frozen=True)
class IndexerWeights:
    q_b: PackedMatrix
    k: PackedMatrix
    k_norm: Tensor
    k_bias: Tensor
    head_weights: Tensor


@dataclass(frozen=True)
class FeedForwardWeights:
    """A dense layer has no router and no experts, and uses `shared` alone."""

    norm: Tensor
    shared: FeedForward | None = None
    experts: FeedForward | None = None
    router: Tensor | None = None
    router_bias: Tensor | None = None


def under(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The weights whose names start with `prefix` and a dot, with that start removed."""
    start = f"{prefix}."
    return {name[len(start) :]: value for name, value in weights.items() if name.startswith(start)}
