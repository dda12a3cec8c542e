"""Compiling the kernels for a card that is not here, and reading what came out."""
