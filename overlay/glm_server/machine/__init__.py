"""This machine: its GPUs, its toolchain, and the doctor that checks them."""
