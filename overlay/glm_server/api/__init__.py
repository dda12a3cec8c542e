"""What a client may ask and what it is answered, as plain functions. No sglang."""
