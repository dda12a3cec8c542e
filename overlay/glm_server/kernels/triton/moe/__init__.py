"""A mixture of experts: the router, the experts' matmuls, and the cache of offloaded experts."""
