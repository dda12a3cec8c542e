"""The built-in demo: a tiny model that recites a few lines."""
