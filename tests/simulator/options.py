"""The variables that shape a simulation. The C++ reads the same ones."""

import os
import sys

MOST_CARDS = 8
_CHOICES = {  # the first of each is the default
    "SIMCARD_COUNT": [str(count) for count in range(1, MOST_CARDS + 1)],
    "SIMCARD_KERNELS": ["compiled", "reference", "hollow"],
    "SIMCARD_LATE": ["0", "1"],
    "SIMCARD_FORK": ["0", "1"],
    "SIMCARD_BROKEN": ["nothing", "peers", "pinning"],
}


def option(name):
    value = os.environ.get(name) or _CHOICES[name][0]
    if value not in _CHOICES[name]:
        sys.exit(f"simulator: {name} is {value!r}\n  fix: use {', '.join(_CHOICES[name])}")
    return value


def check_options():
    for name in _CHOICES:
        option(name)


KERNELS = option("SIMCARD_KERNELS")
