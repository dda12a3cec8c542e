"""The versions that the patches and the overlay are written against."""

from __future__ import annotations

from importlib import metadata

from glm_server.errors import Refusal, refuse_if_any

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
            remedy = f"run `just setup`, or `pip install {name}=={pinned}`"
            reasons.append(Refusal(name, f"{state}, and glm-server needs {pinned}", remedy))
    refuse_if_any(reasons)
