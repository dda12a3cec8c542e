"""What every layer uses: refusals, status messages and the environment's variables."""
