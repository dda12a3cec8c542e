"""The layers of one pipeline stage, with the embedding and the head; and the NextN block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from glm_server.kernels.matrix import PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.model.collectives import Collectives
from glm_server.model.expert_ram import ExpertRam
from glm_server.model.layer import Layer
from glm_server.model.prefill import is_worth_halving, run_in_halves
from glm_server.model.step import LayerState, Step


@dataclass(frozen=True)
class VocabularyShard:
    """A rank's rows of the embedding or the head. Rows past the vocabulary's end are zeros."""

    ops: Ops
    ranks: Collectives
    matrix: PackedMatrix
    first_token: int
    dtype: torch.dtype

    def embed(self, ids: Tensor) -> Tensor:
        rows = ids - self.first_token if self.first_token else ids
        return self.ranks.all_reduce(self.ops.embed(rows, self.matrix, self.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's part of the vocabulary."""
        return self.ops.linear(hidden, (self.matrix,))


@dataclass(frozen=True)
class Decoder:
    """Only the first stage has an embedding, and only the last a norm and a head."""

    ops: Ops
    eps: float
    embedding: VocabularyShard | None
    layers: Sequence[Layer]
    norm: Tensor | None
    head: VocabularyShard | None
    overlaps_prefill: bool
    expert_ram: ExpertRam | None

    def embed(self, ids: Tensor) -> LayerState:
        assert self.embedding
        return LayerState(self.embedding.embed(ids))

    def __call__(self, state: LayerState, step: Step) -> LayerState:
        ranks, topk = self.layers[0].ranks, self.layers[0].config.index_topk
        step = self.layers[0].with_shard_rows(step)
        if self.expert_ram:
            self.expert_ram.start_step(step)
        if self.overlaps_prefill and is_worth_halving(step, ranks, topk):
            parts = [half for layer in self.layers for half in (layer.attend, layer.mlp)]
            return run_in_halves(parts, state, step, ranks)
        for layer in self.layers:
            state = layer(state, step)
        return state

    def final_norm(self, state: LayerState) -> Tensor:
        """The final hidden states, which the head and the NextN block read."""
        assert self.norm is not None
        return self.ops.add_norm(state.hidden, state.residual, self.norm, self.eps)[0]


@dataclass(frozen=True)
class NextN:
    """The MTP block.

    From a token's embedding and the hidden state that predicted that token, it drafts the following
    one.
    """

    layer: Layer
    embedding_norm: Tensor
    hidden_norm: Tensor
    projection: PackedMatrix
    norm: Tensor

    def __call__(self, embedded: Tensor, hidden: Tensor, step: Step) -> Tensor:
        ops, eps = self.layer.ops, self.layer.config.rms_norm_eps
        halves = (embedded, self.embedding_norm), (hidden, self.hidden_norm)
        joined = torch.cat([ops.add_norm(x, None, weight, eps)[0] for x, weight in halves], dim=1)
        state = LayerState(ops.linear(joined, (self.projection,)))
        state = self.layer(state, self.layer.with_shard_rows(step))
        return ops.add_norm(state.hidden, state.residual, self.norm, eps)[0]
