"""What `glm-server bench` runs: a package for each of kernels, model and serve."""
