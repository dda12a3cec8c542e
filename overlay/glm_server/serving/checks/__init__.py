"""Trying a whole server: `selftest` and `check`."""
