"""The overlay inside sglang's processes. Private."""
