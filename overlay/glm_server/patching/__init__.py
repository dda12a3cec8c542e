"""The pinned sglang, and our patches to it."""
