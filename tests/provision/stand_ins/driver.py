#!/usr/bin/python3
"""Stands in, by the name that it is called, for the tools around NVIDIA's kernel modules."""

import os
import shutil
import stat
import sys
from pathlib import Path

CARDS = ("0000:01:00.0", "0000:02:00.0")
VERSION, UVM = Path("/proc/driver/nvidia/version"), Path("/sys/module/nvidia_uvm")
ARGUMENTS = sys.argv[1:]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def options():
    return "".join(path.read_text() for path in Path("/etc/modprobe.d").glob("*.conf"))


def built(kernel):
    module = Path(f"/var/lib/dkms/nvidia-{kernel}")
    return module.read_text() if module.exists() else sys.exit("Module nvidia not found")


def node(name, major, minor):
    Path(f"/dev/{name}").unlink(missing_ok=True)
    os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(major, minor))
    Path(f"/dev/{name}").chmod(0o666)


def power_on():
    for card in (Path("/sys/bus/pci/devices") / address for address in CARDS):
        write(card / "vendor", "0x10de")
        write(card / "class", "0x030000")
        if "blacklist nouveau" not in options():
            (card / "driver").symlink_to("nouveau")


def modprobe():
    assert ARGUMENTS[0] == "-r"
    if Path("/run/gpu-is-busy").exists():
        sys.exit("Module nvidia_uvm is in use")
    shutil.rmtree(UVM, ignore_errors=True)
    if "nvidia" in ARGUMENTS:
        VERSION.unlink(missing_ok=True)


def nvidia_modprobe():
    if Path(f"/sys/bus/pci/devices/{CARDS[0]}/driver").is_symlink():
        sys.exit("nouveau holds the cards")
    if not VERSION.exists():
        version = built(os.uname().release)
        write(
            VERSION, f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {version}  Release"
        )
    if not UVM.exists():
        write(UVM / "parameters/uvm_disable_hmm", "Y" if "uvm_disable_hmm=1" in options() else "N")
        with Path("/var/lib/uvm-loads").open("a") as loads:
            loads.write(".")
            major = 300 + loads.tell()  # no real driver has these
        node("nvidia-uvm", major, 0)
        node("nvidia-uvm-tools", major, 1)


def nvidia_smi():
    for name, minor in {"nvidia0": 0, "nvidia1": 1, "nvidiactl": 255}.items():
        if not Path(f"/dev/{name}").exists():
            node(name, 195, minor)
    write("/run/nvidia-smi", " ".join(ARGUMENTS))


def modinfo():
    version = built(ARGUMENTS[1] if ARGUMENTS[0] == "-k" else os.uname().release)
    print("Dual MIT/GPL" if "license" in ARGUMENTS else version)


def dkms():
    kernel = ARGUMENTS[-1] if "-k" in ARGUMENTS else os.uname().release
    if not Path(f"/usr/src/headers-{kernel}").exists() or Path(f"/run/breaks-{kernel}").exists():
        sys.exit(f"cannot build for {kernel}")
    write(f"/var/lib/dkms/nvidia-{kernel}", Path("/usr/src/nvidia").read_text())


def update_initramfs():
    write("/boot/initrd.img", options())


globals()[Path(sys.argv[0]).name.replace("-", "_")]()
