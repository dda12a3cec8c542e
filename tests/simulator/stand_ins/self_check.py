"""Unless kernels are compiled, the self-check compares the reference with itself."""

from dataclasses import replace

from tests.simulator.options import KERNELS


def shrink(cases):
    """A card's widths would then only cost minutes."""
    if KERNELS != "compiled":
        cases.CARD_SIZES = replace(cases.CARD_SIZES, hidden=256, expert_hidden=256, topk=64)
