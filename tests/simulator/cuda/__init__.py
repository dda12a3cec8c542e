"""CUDA on a CPU: the runtime, the driver, NVML and NCCL in C++, and launches in Python."""
