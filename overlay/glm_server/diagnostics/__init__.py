"""What `doctor`, `selftest`, `check` and `kernels` run."""
