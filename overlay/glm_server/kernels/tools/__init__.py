"""The offline compiler, the benchmark and the self-check."""
