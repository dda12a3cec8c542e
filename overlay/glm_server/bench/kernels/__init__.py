"""The kernels beside their peers and the card's own limits."""
