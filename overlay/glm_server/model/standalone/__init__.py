"""What the model needs to run with no server: a minimal cache, and a loop over steps."""
