"""Checks of the host, each with its remedy. `checks.py` lists them."""
