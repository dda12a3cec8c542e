"""Simulated RTX PRO 6000 cards, on which the GPU path runs unchanged. See docs/simulator.md."""
