"""The sampling options that sglang gets wrong. Other requests still use sglang's kernels."""
