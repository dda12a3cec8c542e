"""What takes the place of machine code in the libraries that a server uses."""
