"""Whole steps of the model, beside the card's own limits and llama.cpp."""
