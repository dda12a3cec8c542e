"""The adapter: our model, in the classes that sglang calls."""
