"""Makes our decoder use given keys and experts, so that bf16's rounding cannot flip a choice."""

import functools
from dataclasses import replace

import torch

from glm_server.model.layer import Layer

SWITCH = "drawn-choices"  # a file in the server's folder
_UNWANTED = -30.0  # a router's logit, far below any real one
_POSITIONS = 1024


class ChangedOps:
    """`ops`, with some of them replaced."""

    def __init__(self, ops, **replaced):
        vars(self).update(replaced, _ops=ops)

    def __getattr__(self, name):
        return getattr(self._ops, name)


def force(choices, patch=setattr):
    """The real ops still run, and everything here can be captured in a CUDA graph.

    `choices.keys(layer, step, own)` and `choices.experts(layer, step, logits, own)` are given the
    results of `select_keys` and `route`, and return what to use instead.
    """
    select, mlp = Layer._select, Layer.mlp

    def forced_select(layer, *arguments):
        return choices.keys(layer, arguments[-1], select(layer, *arguments))

    def forced_mlp(layer, state, step):
        def route(logits, bias, rule):
            return choices.experts(layer, step, logits, layer.ops.route(logits, bias, rule))

        return mlp(replace(layer, ops=ChangedOps(layer.ops, route=route)), state, step)

    patch(Layer, "_select", forced_select)
    patch(Layer, "mlp", forced_mlp)


def routes_to(experts, layer, logits):
    """From the real router, which computes their weights, but is left no other choice."""
    kept = torch.full_like(logits, _UNWANTED).scatter(1, experts, logits.gather(1, experts))
    return layer.ops.route(kept, _no_bias(logits.shape[1], logits.device), layer.routing)


@functools.cache
def _no_bias(experts, device):
    """Made once, since the kernel reads its bias before the launch ahead of it has ended."""
    return torch.zeros(experts).to(device)


def as_selection(keys):
    """In the form of `Ops.select_keys`, from a top-k with a row for each position."""
    keys = keys.sort().values
    return keys.where(keys <= torch.arange(len(keys))[:, None], -1).int()


def _draw(layer, candidates):
    """Random scores with a row for each position, and the same in every process."""
    return torch.rand(_POSITIONS, candidates, generator=torch.Generator().manual_seed(layer))


@functools.cache
def drawn_keys(layer, count, device="cpu"):
    return as_selection((_draw(layer, _POSITIONS) + 1).tril().topk(count).indices).to(device)


@functools.cache
def drawn_experts(layer, count, experts, device="cpu"):
    return _draw(layer, experts).topk(count).indices.to(device)


class DrawnChoices:
    """For a server, whose prompts are not known ahead: choices that depend only on the position.

    They apply while the file `switch` exists, so one server is checked both with and without them.
    """

    def __init__(self, switch):
        self._switch, self._is_on = switch, None

    def read_switch(self, device):
        """Before each step, outside its graph. The graph then reads the flag on the device."""
        if self._is_on is None:
            self._is_on = torch.zeros(1, dtype=torch.bool, device=device)
        self._is_on.fill_(self._switch.exists())

    def keys(self, layer, step, own):
        table = drawn_keys(layer.cache_layer, own.shape[1], own.device)
        return table[step.positions % _POSITIONS].where(self._is_on, own)

    def experts(self, layer, step, logits, own):
        sizes = layer.routing.choices, logits.shape[1]
        table = drawn_experts(layer.cache_layer, *sizes, logits.device)
        ids, weights = routes_to(table[step.positions % _POSITIONS], layer, logits)
        return ids.where(self._is_on, own[0]), weights.where(self._is_on, own[1])
