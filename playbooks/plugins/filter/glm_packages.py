"""The names of the driver's packages, and the repositories that they come from."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

_RELEASES = {"bookworm": "12", "trixie": "13", "jammy": "22.04", "noble": "24.04"}
_FIRST_UNSUFFIXED_BRANCH = 590


def driver_packages(distribution: str, version: object) -> dict[str, list[str]]:
    tools = ["nvidia-persistenced", "nvidia-modprobe"]
    if distribution.lower().startswith("debian"):
        libraries = ["libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1"]
        return {
            "host": ["nvidia-kernel-open-dkms", "nvidia-driver-cuda", *tools],
            "guest": libraries,
        }
    branch = str(version).partition(".")[0]
    suffix = f"-{branch}" if branch.isdigit() and int(branch) < _FIRST_UNSUFFIXED_BRANCH else ""
    library = f"libnvidia-compute{suffix}"
    return {"host": [f"nvidia-dkms{suffix}-open", library, *tools], "guest": [library]}


def header_packages(host: Mapping[str, Any]) -> list[str]:
    """For the running kernel, the one that boots next, and later ones."""
    family = "proxmox" if host["is_proxmox"] else "linux"
    flavour = re.sub(r"^[0-9.]+(-[0-9]+|[+][^-]+)?-", "", host["kernels"]["next"])
    later = "proxmox-default-headers" if host["is_proxmox"] else f"linux-headers-{flavour}"
    return [later, *(f"{family}-headers-{it}" for it in dict.fromkeys(host["kernels"].values()))]


def system_of_image(image: str) -> str:
    """As NVIDIA's repositories name it, such as ubuntu2404. Empty if the name does not say."""
    named = re.search(r"(debian|ubuntu)[-/](\d\d(?:\.\d\d)?|[a-z]+)", image or "ubuntu-24.04")
    release = _RELEASES.get(named[2], named[2]).replace(".", "") if named else ""
    return f"{named[1]}{release}" if named and release.isdigit() else ""


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {
            "glm_driver_packages": driver_packages,
            "glm_header_packages": header_packages,
            "glm_system_of_image": system_of_image,
        }
