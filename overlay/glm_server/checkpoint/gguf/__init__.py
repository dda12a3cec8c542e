"""Reads a GGUF, which may be split into several files, into a `Checkpoint`."""
