"""What stands between a client and sglang's scheduler."""
