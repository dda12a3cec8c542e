"""Trains the built-in demo model: `just train-demo`."""
