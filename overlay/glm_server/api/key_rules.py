"""What counts as a key, and as a key's name.

The playbook loads this module by its path, so it may import only the standard library.
"""

import re

ROLES = "user", "metrics", "admin"
# Shorter than the keys that we make, so that a key in the name's place is not shown.
NAME = re.compile(r"\w[\w.@-]{0,30}", re.ASCII)
SECRET = re.compile(r"[!-~]{1,512}")
LOOKS_LIKE_A_KEY = 16  # characters, or more


def looks_swapped(name: str, secret: str) -> bool:
    """Whether the key seems to stand in the name's place."""
    return len(name) >= LOOKS_LIKE_A_KEY and len(name) > len(secret)


def is_a_role(secret: str) -> bool:
    """True of a line `NAME admin` or `NAME metrics`, from which the key was left out."""
    return secret in ROLES[1:]
