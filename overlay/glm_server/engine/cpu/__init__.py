"""What sglang needs to run on any CPU."""
