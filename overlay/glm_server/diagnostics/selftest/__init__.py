"""`selftest`: each kernel against its reference, then the demo on a real server."""
