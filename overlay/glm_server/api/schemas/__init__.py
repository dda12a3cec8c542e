"""The JSON schemas that clients give for tools and for replies."""
