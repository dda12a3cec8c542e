"""`selftest`: each kernel against its reference, and then the demo, served as the model would be."""
