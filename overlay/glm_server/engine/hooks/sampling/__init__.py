"""The sampling options that sglang gets wrong. Requests without them keep its own kernels."""
