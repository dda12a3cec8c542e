"""Times a running server over HTTP."""
