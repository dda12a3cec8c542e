"""GLM-5's forward pass, on our kernels. Private; imports no sglang."""
