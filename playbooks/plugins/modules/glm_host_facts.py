"""Gathers the state of the cards, the driver and the kernels into the fact `glm_host`."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: glm_host_facts
short_description: Gather the state of the cards, the driver and the kernels
options:
  disk_path:
    description: A path, existing or not, whose disk's free space is wanted.
    type: path
    default: /
  links:
    description: Paths whose real places are wanted.
    type: list
    elements: str
    default: []
"""
_ARGUMENTS = {
    "disk_path": {"type": "path", "default": "/"},
    "links": {"type": "list", "elements": "str", "default": []},
}
_PROXMOX_KEYRING = "/usr/share/keyrings/proxmox-archive-keyring.gpg"  # from version 9


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _output(module: Any, *command: str) -> str:
    if not module.get_bin_path(command[0]):
        return ""
    return str(module.run_command([module.get_bin_path(command[0]), *command[1:]])[1].strip())


def _cards() -> dict[str, str]:
    """Each card's address, and the driver that holds it."""
    return {
        card.name: (card / "driver").resolve().name if (card / "driver").is_symlink() else ""
        for card in sorted(Path("/sys/bus/pci/devices").glob("*"))
        if _text(card / "vendor") == "0x10de" and _text(card / "class").startswith("0x03")
    }


def _next_kernel(running: str) -> str:
    installed = [path.name.removeprefix("vmlinuz-") for path in Path("/boot").glob("vmlinuz-*")]
    newest = max(installed, key=lambda name: [*map(int, re.findall(r"\d+", name))], default=running)
    return _text("/etc/kernel/next-boot-pin") or _text("/etc/kernel/proxmox-boot-pin") or newest


def _lacks_signing_key(module: Any) -> bool:
    states = Path("/sys/firmware/efi/efivars").glob("SecureBoot-*")
    if not any(state.read_bytes().endswith(b"\1") for state in states):
        return False
    keys = ("/var/lib/dkms/mok.pub", "/var/lib/shim-signed/mok/MOK.der")
    return not any("already enrolled" in _output(module, "mokutil", "--test-key", k) for k in keys)


def main() -> None:
    module = AnsibleModule(_ARGUMENTS, supports_check_mode=True)
    loaded = _text("/proc/driver/nvidia/version")
    loaded_version = re.search(r"\s(\d+(?:\.\d+)+)\s", loaded)
    running = _output(module, "uname", "-r")
    kernels = {"running": running, "next": _next_kernel(running)}
    disk = Path(module.params["disk_path"])
    existing = next(path for path in (disk, *disk.parents) if path.exists())
    facts = {
        "cards": _cards(),
        "loaded_version": loaded_version[1] if loaded_version else "",
        "is_open": "Open Kernel" in loaded
        if loaded
        else "MIT" in _output(module, "modinfo", "-F", "license", "nvidia"),
        "is_ours": Path("/etc/glm-server/driver-is-managed").exists(),
        "kernels": kernels,
        "built": {
            role: _output(module, "modinfo", "-k", kernel, "-F", "version", "nvidia")
            for role, kernel in kernels.items()
        },
        "hmm_is_off": _text("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm") == "Y",
        "forces_p2p": "ForceP2P" in _text("/proc/driver/nvidia/params"),
        "command_line": _text("/proc/cmdline").split(),
        "gpu_nodes": sorted(map(str, Path("/dev").glob("nvidia[0-9]*"))),
        "lacks_signing_key": _lacks_signing_key(module),
        "is_proxmox": bool(module.get_bin_path("pct")),
        "proxmox_keyring": _PROXMOX_KEYRING if Path(_PROXMOX_KEYRING).exists() else "",
        "real_paths": {path: str(Path(path).resolve()) for path in module.params["links"]},
        "bridges": [path.parent.name for path in Path("/sys/class/net").glob("*/bridge")],
        "free_gib": shutil.disk_usage(existing).free >> 30,
    }
    module.exit_json(changed=False, ansible_facts={"glm_host": facts})


if __name__ == "__main__":
    main()
