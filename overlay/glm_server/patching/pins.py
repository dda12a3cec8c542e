"""The versions that the patches and the overlay are written against."""

from __future__ import annotations

from importlib import metadata

from glm_server.base.errors import Refusal, refuse_if_any
from glm_server.base.installation import how_to_repair

PINS = {"sglang": "0.5.23", "transformers": "5.19.0"}


def check_pins() -> None:
    reasons = []
    for name, pinned in PINS.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            found = None
        if found != pinned:
            state = f"version {found} is installed" if found else "not installed"
            remedy = f"{how_to_repair()}, or run `pip install {name}=={pinned}`"
            reasons.append(Refusal(name, f"{state}, and glm-server needs {pinned}", remedy))
    refuse_if_any(reasons)
