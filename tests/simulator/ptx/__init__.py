"""Executes the PTX that Triton compiles for SM120, and checks every access."""
