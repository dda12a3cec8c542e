"""The NVIDIA driver, as /proc, /sys and /dev show it."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from glm_server.diagnostics.finding import Finding
from glm_server.machine.driver import (
    OLDEST_DRIVER,
    VERSION_FILE,
    is_too_old,
    kernel_version,
    text_of,
)
from glm_server.machine.toolchain import driver_library

_PLAYBOOK = "run `ansible-playbook site.yml`"
_RECENT_SECONDS = 24 * 3600
# Xids that a program causes, such as by a bad address. They do not point to a faulty card.
_APPLICATION_XIDS = {"13", "31", "43", "45"}


def check_module(root: Path) -> Iterator[Finding]:
    version = kernel_version(root)
    if version is None:
        remedy = f"{_PLAYBOOK}; if `dkms status` lists it, see `modprobe nvidia` and Secure Boot"
        yield Finding("driver", "fail", "the nvidia kernel module is not loaded", remedy)
        return
    if is_too_old(version):
        detail = f"{version} is older than {OLDEST_DRIVER}, which CUDA 13.0 needs"
        yield Finding("driver", "fail", detail, f"remove that driver, and {_PLAYBOOK}")
    else:
        yield Finding("driver", "ok", version)
    if "Open Kernel Module" in (text_of(root / VERSION_FILE) or ""):
        yield Finding("open modules", "ok", "loaded")
    else:
        detail = "the proprietary modules are loaded, and Blackwell cards need the open ones"
        yield Finding("open modules", "fail", detail, f"remove that driver, and {_PLAYBOOK}")
    yield _check_user_space(root, version)


def _check_user_space(root: Path, version: str) -> Finding:
    library = driver_library(root)
    found = library.resolve().name.removeprefix("libcuda.so.") if library else None
    if found == version:
        return Finding("user space", "ok", f"libcuda {version}")
    state = f"is {found}" if found else "is not installed"
    remedy = f"after a driver upgrade, reboot; in a guest, install version {version}: {_PLAYBOOK}"
    return Finding("user space", "fail", f"libcuda {state}; the kernel has {version}", remedy)


def check_nodes(root: Path) -> Finding:
    devices = (text_of(root / "proc/devices") or "").partition("Block devices")[0]
    majors = {name: int(major) for major, name in re.findall(r"(?m)^\s*(\d+) (\S+)$", devices)}
    gpu_major = majors.get("nvidia", majors.get("nvidia-frontend"))
    gpus = sorted(root.glob("dev/nvidia[0-9]*")) or [root / "dev/nvidia0"]
    nodes: dict[Path, int | None] = dict.fromkeys([root / "dev/nvidiactl", *gpus], gpu_major)
    nodes[root / "dev/nvidia-uvm"] = majors.get("nvidia-uvm")
    for node, major in nodes.items():
        if fault := _node_fault(node, major):
            return Finding("device nodes", "fail", f"/dev/{node.name} {fault[0]}", fault[1])
    return Finding("device nodes", "ok", ", ".join(node.name for node in nodes))


def _node_fault(node: Path, major: int | None) -> tuple[str, str] | None:
    remake = "on the host, run `nvidia-modprobe -u -c0 && nvidia-smi -L`; then restart the guest"
    if not node.exists():
        return "is missing", remake
    if not stat.S_ISCHR((status := node.stat()).st_mode):
        return "is an empty file: the host had no such node when the guest started", remake
    if (found := os.major(status.st_rdev)) != major:
        return f"has the stale major {found}; the driver's is {major or 'not registered'}", remake
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EACCES:
            return "is denied to this user", "give it mode 0666; on Proxmox, mode=0666 in its devN"
        if error.errno == errno.EPERM:
            return "is denied by a device rule", f"allow major {major} in the guest: {_PLAYBOOK}"
        return f"cannot be opened: {error.strerror}", "see `dmesg` on the host for NVRM lines"
    return None


def check_hmm(root: Path) -> Finding:
    value = text_of(root / "sys/module/nvidia_uvm/parameters/uvm_disable_hmm")
    if value == "Y":
        return Finding("hmm", "ok", "off")
    if value is None:
        return Finding(
            "hmm", "fail", "nvidia_uvm is not loaded", "on the host: modprobe nvidia_uvm"
        )
    remedy = f"on the host, set `options nvidia_uvm uvm_disable_hmm=1` and reload it: {_PLAYBOOK}"
    return Finding("hmm", "fail", "on; CUDA can then fail although nvidia-smi works", remedy)


def check_xids(root: Path) -> Finding:
    try:
        log = _kernel_log(root)
    except OSError:
        return Finding("xid errors", "skip", "only root on the host can read the kernel's log")
    now = float((text_of(root / "proc/uptime") or "0").split()[0])
    events = re.findall(r"(?m)^\d+,\d+,(\d+),[^;]*;NVRM: Xid \((?:PCI:)?([^)]*)\): (\d+)", log)
    recent = {(card, xid) for at, card, xid in events if now - int(at) / 1e6 < _RECENT_SECONDS}
    if not recent:
        return Finding("xid errors", "ok", "none in the last day")
    detail = ", ".join(f"Xid {xid} on {card}" for card, xid in sorted(recent))
    if {xid for _, xid in recent} <= _APPLICATION_XIDS:
        return Finding("xid errors", "warn", detail, "a program faulted; run `glm-server selftest`")
    remedy = "reboot the host; if it returns, check that card's power, cooling and riser"
    return Finding("xid errors", "fail", detail, remedy)


def _kernel_log(root: Path) -> str:
    descriptor, records = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), []
    try:
        while record := os.read(descriptor, 8192):
            records.append(record)
    except BlockingIOError:  # the end of the log
        pass
    finally:
        os.close(descriptor)
    return b"".join(records).decode(errors="replace")
