"""Facts about this machine: its GPUs, driver, RAM, toolchain and installed service."""
