"""Deliberate faults. Each takes a layer, and returns one that is wrong in a plausible way."""

from dataclasses import replace

import torch

from glm_server.model.loading import rope_table
from tests.support.forcing import ChangedOps


def _with_ops(layer, **replaced):
    return replace(layer, ops=ChangedOps(layer.ops, **replaced))


def dense_attention(layer):
    def locate(selection, slot_table, requests):
        every = torch.arange(slot_table.shape[1])
        return layer.ops.locate(every.where(every <= positions[:, None], -1), slot_table, requests)

    def split_latents(*arguments):
        nonlocal positions
        positions = arguments[4]
        return layer.ops.split_latents(*arguments)

    positions = None
    return _with_ops(layer, locate=locate, split_latents=split_latents)


# Interleaved rope on channels in this order is half-split rope.
_HALVES = torch.arange(64).view(2, 32).T.flatten()


def half_split_rope(layer):
    def split_latents(latents, *rest):
        others, rope = latents[:, :-64], latents[:, -64:]
        return layer.ops.split_latents(torch.cat([others, rope[:, _HALVES]], dim=1), *rest)

    def attend(q_latent, q_rope, *rest):
        return layer.ops.attend(q_latent, q_rope[..., _HALVES], *rest)

    return _with_ops(layer, split_latents=split_latents, attend=attend)


def wrong_rope_base(layer):
    theta = 10 * layer.config.rope_theta
    return replace(layer, cos_sin=rope_table(theta, len(layer.cos_sin), layer.cos_sin.device))


def softmax_scale_of_the_latent(layer):
    """Queries are 576 wide when they meet the cache, but the scale belongs to a head's width."""

    def attend(*arguments):
        return layer.ops.attend(*arguments[:-2], 576**-0.5, arguments[-1])

    return _with_ops(layer, attend=attend)


def swapped_expert_weights(layer):
    """Each of a token's two experts is scaled by the other's weight."""

    def experts(x, gate, up, down, ids, weights, *rest):
        return layer.ops.experts(x, gate, up, down, ids, weights.flip(1), *rest)

    return _with_ops(layer, experts=experts)


def swapped_nvfp4_scales(layer):
    """Each expert's matrices get the scales of another expert."""
    if not (own := layer.feed_forward).experts:
        return layer
    experts = tuple(replace(it, scales=it.scales.flip(0)) for it in own.experts)
    return replace(layer, feed_forward=replace(own, experts=experts))


def half_split_indexer_rope(layer):
    order = torch.cat([_HALVES, torch.arange(64, 128)])

    def store_index_keys(cache, slots, keys, weight, bias, *rest):
        layer.ops.store_index_keys(cache, slots, keys[:, order], weight[order], bias[order], *rest)

    def select_keys(queries, *rest):
        return layer.ops.select_keys(queries[..., order], *rest)

    return _with_ops(layer, store_index_keys=store_index_keys, select_keys=select_keys)


def router_without_its_bias(layer):
    return _with_ops(
        layer, route=lambda logits, bias, rule: layer.ops.route(logits, 0 * bias, rule)
    )
