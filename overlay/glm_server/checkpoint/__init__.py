"""Reads a model's files. Private; imports no torch."""
