"""Triton kernels, each beside its torch reference. Private; imports no sglang."""
