"""The syntax of a size of memory, such as `96GiB`, in lower case.

The playbook loads this module by its path, so it may import only the standard library.
"""

import re

SIZE = r"(?P<size>\d{1,9}(?:\.\d+)?)\s*(?:(?P<unit>[mgt])(?:i?b)?)?"
# Memory is sold in binary units under decimal names: a "96 GB" card holds 96 GiB.
_UNITS = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def bytes_of(match: re.Match[str]) -> int:
    """The size in a match of `SIZE`. A number with no unit counts GiB."""
    return int(float(match["size"]) * _UNITS[match["unit"] or "g"])
