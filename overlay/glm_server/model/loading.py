"""Builds one rank's part of the model from a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from glm_server.base.environment import PREFETCH_VARIABLE, PREFILL_OVERLAP_VARIABLE, is_on
from glm_server.checkpoint.dimensions import ROPE
from glm_server.checkpoint.model import Checkpoint
from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.model.collectives import Collectives, SingleRank
from glm_server.model.decoder import Decoder, NextN, VocabularyShard
from glm_server.model.expert_ram import ExpertRam
from glm_server.model.layer import Layer
from glm_server.model.matrices import read_matrices
from glm_server.model.offloaded_experts import OffloadedExperts
from glm_server.model.sharded_attention import ShardedAttention
from glm_server.model.weights import AttentionWeights, FeedForwardWeights, IndexerWeights, under
from glm_server.planning.geometry import PAGE
from glm_server.planning.partition import expert_pieces, heads_of_rank
from glm_server.planning.placement import Placement, Storage, float_type, place, place_draft

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    ops: Ops
    device: torch.device
    dtype: torch.dtype
    context: int
    ranks: Collectives = field(default_factory=SingleRank)
    # Takes the total bytes to read, and returns a callback for each count of bytes read.
    progress: Callable[[int], Advance] = lambda total: lambda count: None
    read: Callable[..., Iterator[tuple[Placement, tuple[PackedMatrix, ...]]]] = read_matrices
    # The ranks over which the attention cache is sharded.
    shard_ranks: Collectives = field(default_factory=SingleRank)
    offloaded_layers: Sequence[int] = ()  # the layers whose experts stay in RAM
    expert_slots: int = 0

    def decoder(self, layers: range | None = None) -> Decoder:
        config = self.checkpoint.config
        layers = range(config.num_hidden_layers) if layers is None else layers
        weights = self._read(place(self.checkpoint, self.ranks.size, self.ranks.rank, layers))
        embedding, head = (self._vocabulary(weights.get(name)) for name in ("embedding", "head"))
        if "norm" in weights:
            head = head or embedding  # when they are tied
        offloaded = {n: weights.pop(_experts_of(n)) for n in self.offloaded_layers}
        ram = ExpertRam(config, offloaded) if offloaded else None
        own = [self._layer(under(weights, str(index)), index, index) for index in layers]
        own = [replace(it, expert_ram=ram) if it.cache_layer in offloaded else it for it in own]
        if is_on(PREFETCH_VARIABLE, default=False):
            own = [_prefetching(*pair) for pair in zip(own, [*own[1:], None], strict=True)]
        ends, overlaps = (weights.get("norm"), head), is_on(PREFILL_OVERLAP_VARIABLE, default=True)
        return Decoder(self.ops, config.rms_norm_eps, embedding, own, *ends, overlaps, ram)

    def next_n(self) -> NextN:
        """The draft has a cache of its own, in which it is layer 0."""
        weights = self._read(place_draft(self.checkpoint, self.ranks.size, self.ranks.rank))
        layer = self._layer(under(weights, "layer"), self.checkpoint.config.num_hidden_layers, 0)
        return NextN(layer, **under(weights, "own"))

    def _vocabulary(self, matrix: PackedMatrix | None) -> VocabularyShard | None:
        if matrix is None:
            return None
        return VocabularyShard(
            self.ops, self.ranks, matrix, self.ranks.rank * matrix.rows, self.dtype
        )

    def _layer(self, weights: Mapping[str, Any], index: int, cache_layer: int) -> Layer:
        config, indexer = self.checkpoint.config, under(weights, "indexer")
        block, cos_sin = f"blk.{index}.", rope_table(config.rope_theta, self.context, self.device)
        return Layer(
            config,
            self.ops,
            self.ranks,
            cos_sin,
            cache_layer,
            AttentionWeights(**under(weights, "attention")),
            IndexerWeights(**indexer) if indexer else None,
            FeedForwardWeights(**under(weights, "feed_forward")),
            self._routing(block),
            self._shards(block, cos_sin) if self.shard_ranks.size > 1 else None,
            None,
        )

    def _routing(self, block: str) -> RoutingRule:
        config, ranks = self.checkpoint.config, self.ranks
        choices = config.num_experts_per_tok
        rule = RoutingRule(choices, config.n_group, config.topk_group, config.norm_topk_prob)
        pieces = expert_pieces(self.checkpoint, block, ranks.size)
        return replace(rule, pieces=pieces, ranks=ranks.size, rank=ranks.rank) if pieces else rule

    def _shards(self, block: str, cos_sin: Tensor) -> ShardedAttention:
        config, most = (
            self.checkpoint.config,
            len(heads_of_rank(self.checkpoint, block, self.ranks.size, 0)),
        )
        scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        return ShardedAttention(self.ops, self.shard_ranks, most, cos_sin, scale)

    def _read(self, placements: Sequence[Placement]) -> dict[str, Any]:
        advance = self.progress(sum(part.file_bytes for each in placements for part in each.slices))
        targets = set(map(_experts_of, self.offloaded_layers))
        weights: dict[str, Any] = {}
        # Load offloaded experts first, so that freeing them does not fragment GPU memory.
        offloaded = [[each] for each in placements if each.target in targets]
        for some in *offloaded, [each for each in placements if each.target not in targets]:
            weights |= {
                placement.target: self._stored(placement, matrices)
                for placement, matrices in self.read(some, self.ops, self.device, advance)
            }
            torch.cuda.empty_cache()
        return weights

    def _stored(self, placement: Placement, matrices: tuple[PackedMatrix, ...]) -> Any:
        if placement.target in map(_experts_of, self.offloaded_layers):
            gate, up, down = matrices
            slots = self.expert_slots * gate.stack // self.checkpoint.config.n_routed_experts
            return OffloadedExperts(self.ops, (gate, up, down), max(slots, 1))
        if placement.storage is Storage.PACKED:
            return matrices if len(matrices) > 1 else matrices[0]
        values = self.ops.dequantize(matrices[0], torch.float32)
        if placement.storage is Storage.FLOAT32:
            return values.view(placement.slices[0].tensor.shape)
        turned = values.mT.to(self.dtype).contiguous()
        stack, rows, columns = turned.shape
        matrix = self.ops.allocate(float_type(turned.itemsize), stack, rows, columns, self.device)
        self.ops.fill(matrix, 0, 0, turned.view(torch.uint8))
        return matrix


def _experts_of(layer: int) -> str:
    return f"{layer}.feed_forward.experts"


def _prefetching(layer: Layer, following: Layer | None) -> Layer:
    """Sets what to prefetch during each all-reduce: the next large matrix that all tokens read."""
    router = layer.feed_forward.router
    after = [following.attention.q_a.data] if following else []
    return replace(layer, prefetched=([] if router is None else [router], after))


@functools.cache
def rope_table(theta: float, context: int, device: torch.device) -> Tensor:
    """Each position's cosines, then its sines. An extra page covers drafts past the context."""
    speeds = 1 / theta ** (torch.arange(0, ROPE, 2, dtype=torch.float32) / ROPE)
    positions = torch.arange(context + PAGE, dtype=torch.float32, device=device)
    angles = torch.outer(positions, speeds.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
