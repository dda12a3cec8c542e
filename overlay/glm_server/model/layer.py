"""A decoder layer, from top to bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from glm_server.base.heartbeat import beat
from glm_server.checkpoint.config import ModelConfig
from glm_server.kernels.ops import Ops
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.model.collectives import Collectives
from glm_server.model.expert_ram import ExpertRam
from glm_server.model.prefill import select_across_ranks
from glm_server.model.sharded_attention import Query, ShardedAttention
from glm_server.model.step import LayerState, Step
from glm_server.model.weights import AttentionWeights, FeedForwardWeights, IndexerWeights


@dataclass(frozen=True)
class Layer:
    config: ModelConfig
    ops: Ops
    ranks: Collectives
    cos_sin: Tensor
    cache_layer: int
    attention: AttentionWeights
    indexer: IndexerWeights | None  # without one, the layer uses the last selection that was made
    feed_forward: FeedForwardWeights
    routing: RoutingRule
    shards: ShardedAttention | None  # set when the attention cache is sharded over ranks
    expert_ram: ExpertRam | None  # set when this layer's experts are offloaded to RAM
    # Weights to bring into L2 during each of the two all-reduces.
    prefetched: tuple[Sequence[Tensor], Sequence[Tensor]] = (), ()

    def with_shard_rows(self, step: Step) -> Step:
        """Adds where this shard writes each token. All layers agree, so call it once a step."""
        return self.shards.with_rows(step) if self.shards else step

    def __call__(self, state: LayerState, step: Step) -> LayerState:
        for half, upcoming in zip((self.attend, self.mlp), self.prefetched, strict=True):
            state = half(state, step)
            for weights in () if step.is_prefill else upcoming:
                self.ops.prefetch(weights)
            state = replace(state, hidden=self.ranks.all_reduce(state.hidden))
        return state

    def attend(self, state: LayerState, step: Step) -> LayerState:
        """The attention half.

        Like `mlp`, it leaves in `hidden` a partial sum, to be all-reduced.
        """
        beat()
        ops, config, own, indexer = self.ops, self.config, self.attention, self.indexer
        eps, cache = config.rms_norm_eps, step.cache.latents(self.cache_layer)
        rope = self.cos_sin, step.positions

        probe = indexer.head_weights if indexer else None
        x, residual, head_weights = ops.add_norm(state.hidden, state.residual, own.norm, eps, probe)
        latents, norms = ops.linear(x, (own.q_a, own.kv_a)), (own.q_a_norm, own.kv_a_norm)
        rows = step.slots if step.shard_rows is None else step.shard_rows
        query_latent = ops.split_latents(latents, norms, eps, *rope, cache, rows)
        queries = ops.linear(query_latent, (own.q_b, indexer.q_b) if indexer else (own.q_b,))
        queries, index_queries = queries[:, : own.q_b.rows], queries[:, own.q_b.rows :]

        selection, slots = state.selection, state.selected_slots
        if indexer and head_weights is not None:
            selection, slots = self._select(indexer, x, index_queries, head_weights, step), None
        assert selection is not None, "the stage before hands on its selection"
        if slots is None:
            slots = ops.locate(selection, step.slot_table, step.requests)
            if self.shards:
                slots = ops.shard_rows_of(slots, self.shards.ranks.rank, self.shards.ranks.size)

        # Absorbed MLA: k_b takes each query into the latent space, and v_b takes the result back.
        heads = queries.unflatten(1, (own.k_b.stack, -1))
        q_nope, q_rope = heads.split([config.qk_nope_head_dim, config.qk_rope_head_dim], dim=2)
        q_latent, scale = ops.per_head(q_nope, own.k_b), heads.shape[2] ** -0.5
        if self.shards:
            query = Query(q_latent, q_rope, selection, slots)
            values = self.shards.attend(query, step, cache, own.v_b)
        else:
            values = ops.attend(q_latent, q_rope, *rope, cache, slots, scale, own.v_b)
        output = ops.linear(values.flatten(1), (own.output,))
        return LayerState(output, residual, selection, slots)

    def _select(
        self, own: IndexerWeights, x: Tensor, queries: Tensor, head_weights: Tensor, step: Step
    ) -> Tensor:
        """Returns positions, not slots: later pipeline stages reuse them with other caches."""
        ops, config = self.ops, self.config
        cache, rope = step.cache.index_keys(self.cache_layer), (self.cos_sin, step.positions)
        keys = ops.linear(x, (own.k,))
        ops.store_index_keys(cache, step.slots, keys, own.k_norm, own.k_bias, *rope)
        queries = queries.unflatten(1, (config.index_n_heads, config.index_head_dim))

        def select(some: Tensor | slice) -> Tensor:
            asked = queries[some], head_weights[some], self.cos_sin, step.positions[some]
            requests, topk = step.requests[some], config.index_topk
            return ops.select_keys(*asked, cache, step.slot_table, requests, step.max_length, topk)

        return select_across_ranks(select, step, self.ranks, config.index_topk)

    def mlp(self, state: LayerState, step: Step) -> LayerState:
        """The feed-forward half: a mixture of experts, or in the first layers one dense MLP."""
        ops, config, own = self.ops, self.config, self.feed_forward
        eps = config.rms_norm_eps
        x, residual, logits = ops.add_norm(state.hidden, state.residual, own.norm, eps, own.router)
        if logits is not None and own.router_bias is not None:
            experts, (ids, weights) = own.experts, ops.route(logits, own.router_bias, self.routing)
            if self.expert_ram:
                experts, ids = self.expert_ram.experts_for(self.cache_layer, ids, step)
            assert experts
            output = ops.experts(
                x, *experts, ids, weights, config.routed_scaling_factor, own.shared
            )
        else:  # a narrow MLP can leave this rank with no columns
            output = ops.gated_mlp(x, *own.shared) if own.shared else torch.zeros_like(x)
        return replace(state, hidden=output, residual=residual)
