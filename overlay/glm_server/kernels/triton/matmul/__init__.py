"""Matmuls on packed weights: dense layers, the main loop that experts share, and the tiles."""
