"""What every kernel uses: launching, compiling ahead, graph capture and single instructions."""
