"""A folder that checks and times the model on a borrowed GPU, with no network and no sglang."""
