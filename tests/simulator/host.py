"""/proc, /sys and /dev as a healthy GPU host has them."""

import platform
import struct
from dataclasses import dataclass

DRIVER = "580.95.05"
VERSION = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {DRIVER}  Release Build\n"
BRIDGE = "sys/devices/pci0000:e0/0000:e0:01.0"
LIBRARIES = f"usr/lib/{platform.machine()}-linux-gnu"


@dataclass(frozen=True)
class Link:
    target: str


def address_of(card):
    return f"0000:{0xE1 + card:02x}:00.0"


def config_space(acs_control):
    # Error reporting comes first, and links to ACS.
    space = bytearray(4096)
    struct.pack_into("<HH", space, 0x100, 0x0001, 0x148 << 4 | 1)
    struct.pack_into("<4H", space, 0x148, 0x000D, 1, 0x5F, acs_control)
    return bytes(space)


def healthy_files(cards):
    nodes = "nvidiactl", "nvidia-uvm", *(f"nvidia{card}" for card in range(cards))
    files = {
        "proc/driver/nvidia/version": VERSION,
        # The nodes are links to /dev/null, whose major is 1.
        "proc/devices": "Character devices:\n 1 nvidia\n 1 nvidia-uvm\n\nBlock devices:\n 8 sd\n",
        **{f"dev/{node}": Link("/dev/null") for node in nodes},
        "dev/kmsg": "",
        "sys/module/nvidia_uvm/parameters/uvm_disable_hmm": "Y\n",
        f"{LIBRARIES}/libcuda.so.1": Link(f"libcuda.so.{DRIVER}"),
        f"{LIBRARIES}/libcuda.so.{DRIVER}": "",
        f"{BRIDGE}/config": config_space(0x01),
    }
    for address in map(address_of, range(cards)):
        card = f"{BRIDGE}/{address}"
        files |= {
            f"sys/bus/pci/devices/{address}": Link(f"../../../../{card}"),
            f"{card}/vendor": "0x10de\n",
            f"{card}/class": "0x030000\n",
            f"{card}/driver": Link("drivers/nvidia"),
            f"{card}/iommu_group/type": "identity\n",
            f"{card}/current_link_width": "16\n",
            f"{card}/max_link_width": "16\n",
            f"{card}/local_cpulist": "0\n",
        }
    return files


def write_tree(root, files):
    """A file whose content is None is left out."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content.target)
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
