"""Finds what is wrong with a host or its inventory. A fault states its cause, then its remedy."""

from __future__ import annotations

import re
import runpy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The controller has this checkout, but not the package's requirements.
_PACKAGE = Path(__file__).resolve().parents[3] / "overlay/glm_server"
_units = SimpleNamespace(**runpy.run_path(str(_PACKAGE / "base/units.py")))
_nvidia = SimpleNamespace(**runpy.run_path(str(_PACKAGE / "machine/driver.py")))

_SYSTEMS = ("Debian 12", "Debian 13", "Ubuntu 24")
_ON_THE_HUB = re.compile(
    r"[\w.-]+/[\w.-]+([:@].+)?$|(https?://)?(www\.)?(huggingface|hf)\.co/|hf://"
)
# dkms makes its key only in its first build, and before 3.1 it has no command for that.
_MAKE_DKMS_KEY = (
    "apt install dkms mokutil openssl && cd /var/lib/dkms && { test -e mok.pub || "
    "openssl req -new -x509 -nodes -days 36500 -subj /CN=dkms -newkey rsa:2048 -keyout mok.key "
    "-addext extendedKeyUsage=codeSigning -outform DER -out mok.pub; } && mokutil --import mok.pub"
)
_MAKE_UBUNTU_KEY = (
    "apt install dkms shim-signed && update-secureboot-policy --new-key && "
    "mokutil --import /var/lib/shim-signed/mok/MOK.der"
)
_AMPLE_BESIDE_PINNED_MIB, _KEPT_BY_HOST_MIB = 40 << 10, 4 << 10
_LEAST_MEMORY_MIB = 7500  # what the kernel leaves of 8 GiB


@dataclass(frozen=True)
class Settings:
    """The inventory's variables, without their prefix."""

    platform: str
    device: str
    model: str
    models_dir: str
    port: int
    env_names: list[str]
    driver_version: str
    guest_adopt: bool
    guest_name: str
    guest_bridge: str
    guest_address: str
    guest_disk_gib: int
    guest_memory_gib: int
    pinned_mib: int  # by --expert-ram and --ram-cache

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Settings:
        derived = {
            "env_names": [str(name) for name in settings["env"]],
            "pinned_mib": pinned_mib(settings["arguments"]),
        }
        return cls(**{it.name: {**settings, **derived}[it.name] for it in fields(cls)})

    @property
    def has_guest(self) -> bool:
        return self.platform != "metal"


@dataclass(frozen=True)
class Host:
    """What Ansible's own facts and the module glm_host_facts found."""

    system: str
    service_manager: str
    is_proxmox: bool
    memory_mib: int
    free_gib: int
    bridges: list[str]
    card_holders: list[str]  # for each card, the kernel module that has it
    driver_version: str  # empty if none is installed
    driver_is_open: bool
    driver_is_ours: bool
    lacks_signing_key: bool
    real_paths: dict[str, str]  # of the model and its folders

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Host:
        own = facts["glm_host"]
        return cls(
            system=f"{facts['distribution']} {facts['distribution_major_version']}",
            service_manager=facts["service_mgr"],
            is_proxmox=own["is_proxmox"],
            memory_mib=facts["memtotal_mb"],
            free_gib=own["free_gib"],
            bridges=list(own["bridges"]),
            card_holders=list(own["cards"].values()),
            driver_version=own["loaded_version"] or own["built"]["running"],
            driver_is_open=own["is_open"],
            driver_is_ours=own["is_ours"],
            lacks_signing_key=own["lacks_signing_key"],
            real_paths=dict(own["real_paths"]),
        )


def pinned_mib(arguments: list[Any]) -> int:
    """What the server's arguments pin in RAM. The server itself refuses a malformed size."""
    pattern = rf"--(?P<flag>expert-ram|ram-cache)[= ] *{_units.SIZE}"
    matches = re.finditer(pattern, " ".join(map(str, arguments)).lower())
    return sum({it["flag"]: _units.bytes_of(it) >> 20 for it in matches if it["unit"]}.values())


def guest_memory_mib(chosen_gib: int, arguments: list[Any], host_mib: int) -> int:
    """By default nine tenths of the host's, and more if what is pinned needs it."""
    wanted = min(pinned_mib(arguments) + _AMPLE_BESIDE_PINNED_MIB, host_mib - _KEPT_BY_HOST_MIB)
    default = max(host_mib * 9 // 10, wanted if pinned_mib(arguments) else 0)
    return chosen_gib * 1024 or default


def find_faults(typed: Mapping[str, Any], facts: Mapping[str, Any]) -> list[str]:
    settings, host = Settings.of(typed), Host.of(facts)
    faults = [*_system(settings, host), *_model(settings, host), *_service(settings)]
    if settings.has_guest and not settings.guest_adopt:
        faults += _new_guest(settings, host)
    if settings.device == "cuda":
        faults += [*_cards(host), *_driver(settings, host)]
    return faults


def _system(settings: Settings, host: Host) -> Iterator[str]:
    if host.system not in _SYSTEMS or host.service_manager != "systemd":
        yield (
            f"The host runs {host.system} with {host.service_manager}. "
            "Use Proxmox VE 8 or 9, Debian 12 or 13, or Ubuntu 24.04, with systemd."
        )
    if settings.has_guest and host.is_proxmox != (settings.platform == "proxmox"):
        verb = "is" if host.is_proxmox else "is not"
        yield f"The host {verb} Proxmox VE. Correct glm_server_platform."
    if host.memory_mib < _LEAST_MEMORY_MIB or 0 < settings.guest_memory_gib < 8:
        yield (
            "The server needs 8 GiB of memory, and more for each further card. "
            "Add some, or raise glm_server_guest_memory_gib."
        )
    is_short = 0 < settings.guest_memory_gib << 10 < settings.pinned_mib + _LEAST_MEMORY_MIB
    if settings.has_guest and settings.pinned_mib and is_short:
        yield (
            f"glm_server_arguments pin up to {settings.pinned_mib >> 10} GiB, more than fits. "
            "Leave glm_server_guest_memory_gib out, and the playbook sizes it."
        )
    # On Proxmox the guest's disk comes from a storage pool, not from the host's file system.
    if (host.free_gib < 20 and settings.platform != "proxmox") or settings.guest_disk_gib < 32:
        yield (
            "An environment takes 10 GiB, and an upgrade is built beside it; "
            f"the host has {host.free_gib} GiB free. "
            "Keep 20 GiB free, and glm_server_guest_disk_gib at 32 or more."
        )


def _model(settings: Settings, host: Host) -> Iterator[str]:
    model, folder = settings.model, settings.models_dir
    if not re.match(r"(/[^/,\n]+)+$", folder):
        yield (
            "glm_server_models_dir must be an absolute path, with no comma and no slash at its end."
        )
    if model.startswith("/"):
        if settings.has_guest and not model.startswith(f"{folder}/"):
            yield (
                f"The guest sees only {folder}. "
                "Move the model there, or change glm_server_models_dir."
            )
        elif settings.has_guest and (real := host.real_paths.get(model)):
            shared = (f"{place}/" for path, place in host.real_paths.items() if path != model)
            if not f"{real}/".startswith(tuple(shared)):
                yield (
                    f"{model} leads to {real}, and the guest sees only {folder}. "
                    "Move the model there, or change glm_server_models_dir."
                )
    elif model and not _ON_THE_HUB.match(model):
        yield "glm_server_model is neither owner/repo:QUANT, a link to that, nor an absolute path."


def _service(settings: Settings) -> Iterator[str]:
    if not 1024 <= settings.port <= 65535:
        yield "glm_server_port must be from 1024 to 65535, since the service does not run as root."
    for name in settings.env_names:
        if not re.match(r"[A-Za-z_]\w*$", name):
            yield f"glm_server_env: {name} is not a variable's name."


def _new_guest(settings: Settings, host: Host) -> Iterator[str]:
    # lxcbr0 comes with LXC, which may not be installed yet.
    if settings.guest_bridge not in (*host.bridges, "lxcbr0"):
        yield (
            f"The host has no bridge {settings.guest_bridge}. "
            f"Set glm_server_guest_bridge to one of {host.bridges}."
        )
    if not re.match(r"dhcp$|[0-9.]+/[0-9]+$", settings.guest_address):
        yield (
            "glm_server_guest_address must be dhcp, "
            "or an IPv4 address with its prefix length, such as 192.0.2.10/24."
        )
    if not re.match(r"[a-zA-Z0-9][a-zA-Z0-9-]*$", settings.guest_name):
        yield "glm_server_guest_name must be a host name: letters, digits and hyphens."


def _cards(host: Host) -> Iterator[str]:
    if not host.card_holders:
        yield "The host has no NVIDIA card. For a trial without one, set glm_server_device: cpu."
    elif set(host.card_holders) == {"vfio-pci"}:
        yield (
            "vfio-pci holds every card. "
            "Take their ids out of /etc/modprobe.d and the kernel's command line, and reboot."
        )


def _driver(settings: Settings, host: Host) -> Iterator[str]:
    if host.driver_version and not host.driver_is_ours:
        if not host.driver_is_open or _nvidia.is_too_old(host.driver_version):
            kind = "open" if host.driver_is_open else "proprietary"
            yield (
                f"Someone else installed the {kind} driver {host.driver_version}, "
                f"and it takes the open modules, {_nvidia.OLDEST_DRIVER} or later. "
                "Remove it, and the playbook installs its own."
            )
    elif host.lacks_signing_key:
        command = _MAKE_UBUNTU_KEY if host.system.startswith("Ubuntu") else _MAKE_DKMS_KEY
        yield (
            "Secure Boot is on, and no key for dkms is enrolled, so the driver could not load. "
            f"Turn it off, or run this as root, and confirm at the next boot: `{command}`"
        )
    wanted = settings.driver_version
    if not re.match(r"\d+\.\d+(\.\d+)?$", wanted) or _nvidia.is_too_old(wanted):
        oldest = _nvidia.OLDEST_DRIVER
        yield f"glm_server_driver_version must be a whole version, {oldest} or later."


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {"glm_faults": find_faults, "glm_guest_memory_mib": guest_memory_mib}
