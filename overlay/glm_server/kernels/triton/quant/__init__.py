"""Quantized weights: their packed layout, repacking a file's bytes, and a decoder for each type."""
