"""The machine: its GPUs, packages, ports and processes. Private."""
