"""Decides what runs where, from a header alone. Private; imports no torch."""
