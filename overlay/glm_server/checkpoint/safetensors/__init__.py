"""Reads a folder of safetensors, as published on the Hub, into a `Checkpoint`."""
