"""Which layers keep their experts in the host's RAM, and what that costs each card."""

from __future__ import annotations

from dataclasses import dataclass

from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.weights import weights_of

_STAGING_BUFFERS = 2  # each holds a whole layer: one is computed while the next is fetched


@dataclass(frozen=True)
class Offload:
    """What offloading takes on the rank that holds the most weights."""

    sizes: dict[int, int]  # the bytes of experts in each offloaded layer
    experts: int
    slots: int  # for each of those layers

    @property
    def ram_bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def card_bytes(self) -> int:
        staging = _STAGING_BUFFERS * max(self.sizes.values(), default=0)
        return staging + -(-self.ram_bytes * self.slots // self.experts)

    def more_slots_in(self, free: int) -> int:
        fitting = max(free, 0) * self.experts // self.ram_bytes if self.sizes else 0
        return min(fitting, self.experts - self.slots)


def expert_bytes(model: Checkpoint, tp: int, repacked: bool) -> dict[int, int]:
    """The bytes of each layer's experts.

    The NextN block is left out: it runs several times a step, so it always stays on the card.
    """
    layers = range(model.config.first_k_dense_replace, model.config.num_hidden_layers)
    return {n: weights_of(model, tp, range(n, n + 1), 2, repacked).experts for n in layers}


def offloaded_layers(model: Checkpoint, tp: int, repacked: bool, ram: int) -> dict[int, int]:
    """The layers to offload, with their bytes on a rank. `ram` is the limit for all ranks."""
    offloaded = {}
    for layer, size in expert_bytes(model, tp, repacked).items() if ram else ():
        if size * tp <= ram:
            offloaded[layer], ram = size, ram - size * tp
    return offloaded
