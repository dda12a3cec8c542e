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

    `choices.keys(layer, step, selection)` returns the selection to use, and
    `choices.experts(layer, step, logits, bias)` the router's inputs; see `only`.
    """
    select, mlp = Layer._select, Layer.mlp

    def forced_select(layer, *arguments):
        return choices.keys(layer, arguments[-1], select(layer, *arguments))

    def forced_mlp(layer, state, step):
        def route(logits, bias, rule):
            return layer.ops.route(*choices.experts(layer, step, logits, bias), rule)

        return mlp(replace(layer, ops=ChangedOps(layer.ops, route=route)), state, step)

    patch(Layer, "_select", forced_select)
    patch(Layer, "mlp", forced_mlp)


def only(experts, logits, bias):
    """Inputs from which the router must choose `experts`. It still computes their weights."""
    kept = torch.full_like(logits, _UNWANTED).scatter(1, experts, logits.gather(1, experts))
    return kept, torch.zeros_like(bias)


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

    def keys(self, layer, step, selection):
        table = drawn_keys(layer.cache_layer, selection.shape[1], selection.device)
        return table[step.positions % _POSITIONS].where(self._is_on, selection)

    def experts(self, layer, step, logits, bias):
        table = drawn_experts(layer.cache_layer, layer.routing.choices, len(bias), bias.device)
        forced = only(table[step.positions % _POSITIONS], logits, bias)
        return forced[0].where(self._is_on, logits), forced[1].where(self._is_on, bias)
