"""Sparse latent attention, and the writes to its cache."""
