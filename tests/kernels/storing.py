"""Writes given rows to the attention cache, through the op that also norms and rotates them."""

import torch


def store_rows(ops, cache, slots, rows):
    """The norm's huge epsilon makes it a division by 2**50, which its weights undo exactly."""
    gains, no_turn = (
        torch.full((512,), 2.0**50),
        torch.cat([torch.ones(1, 32), torch.zeros(1, 32)], 1),
    )
    gains, no_turn, slots = (it.to(cache.device) for it in (gains, no_turn, slots))
    latents = torch.cat([rows[:, :512], rows], 1).to(cache.device)
    ops.split_latents(latents, (gains, gains), 2.0**100, no_turn, slots * 0, cache, slots)
