"""The rig's apt repositories: Debian's own packages, and stand-ins for the driver's."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.provision.images import IMAGES

DRIVERS = ("595.71.05", "595.112.07")
NEXT_KERNEL = "99.1.0-1-amd64"
_LIBRARIES = ("libcuda1", "libnvidia-ml1", "libnvidia-ptxjitcompiler1")
_TOOLS = ("nvidia-driver-cuda", "nvidia-modprobe")
_PERSISTENCED = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"


def _package(folder, name, version, files=None, control=""):
    with tempfile.TemporaryDirectory() as tree:
        head = f"Package: {name}\nVersion: {version}\nArchitecture: all\nDescription: stand-in\n"
        head += "Maintainer: nobody\n"
        for path, text in {"DEBIAN/control": head + control, **(files or {})}.items():
            (target := Path(tree) / path).parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            target.chmod(0o755 if text.startswith("#!") else 0o644)
        Path(tree).chmod(0o755)
        folder.mkdir(parents=True, exist_ok=True)
        deb = folder / f"{name}_{version}_all.deb"
        subprocess.run(
            ["dpkg-deb", "-Znone", "-b", tree, deb], check=True, stdout=subprocess.DEVNULL
        )


def _index(folder):
    listing = subprocess.run(
        ["dpkg-scanpackages", "-m", "."], cwd=folder, check=True, capture_output=True
    )
    (folder / "Packages").write_bytes(listing.stdout)


def build_repositories(folder, url):
    host, nvidia, proxmox = folder / "host", folder / "nvidia", folder / "pve"
    _index(shutil.copytree(IMAGES / "debs", folder / "guest"))
    for name in (
        "dkms",
        "linux-headers-amd64",
        "apparmor",
        "dnsmasq-base",
        "wget",
        "xz-utils",
    ):
        _package(host, name, "1")
    for kernel in (os.uname().release, NEXT_KERNEL):
        for family, place in ("proxmox", proxmox), ("linux", host):
            _package(place, f"{family}-headers-{kernel}", "1", {f"usr/src/headers-{kernel}": ""})
    _package(host, "python3-dev", "3.13.5-1")
    _package(proxmox, "proxmox-default-headers", "1")
    _index(host)
    _index(proxmox)
    for machine in "amd64", "arm64":
        (listing := proxmox / f"dists/trixie/pve-no-subscription/binary-{machine}").mkdir(
            parents=True
        )
        shutil.copy(proxmox / "Packages", listing)

    for version in DRIVERS:
        pin = f"Package: *nvidia* libcuda*\nPin: version {version}*\nPin-Priority: 1000\n"
        _package(
            nvidia,
            f"nvidia-driver-pinning-{version}",
            f"{version}-1",
            {"etc/apt/preferences.d/nvidia-driver-pin": pin},
        )
        for name in (*_LIBRARIES, *_TOOLS):
            _package(nvidia, name, f"{version}-1")
        unit = {"usr/lib/systemd/system/nvidia-persistenced.service": _PERSISTENCED}
        _package(nvidia, "nvidia-persistenced", f"{version}-1", unit)
        source = {
            "usr/src/nvidia": version,
            "DEBIAN/postinst": "#!/bin/sh\n/usr/local/sbin/dkms autoinstall\n",
        }
        _package(nvidia, "nvidia-kernel-open-dkms", f"{version}-1", source, "Depends: dkms\n")
    _index(nvidia)
    address = {"etc/apt/sources.list.d/cuda.list": f"deb [trusted=yes] {url}/nvidia ./\n"}
    for system in ("debian12", "debian13"):
        for machine in ("x86_64", "sbsa"):
            _package(folder / system / machine, "cuda-keyring", "1.1-1", address)
            shutil.copy(nvidia / "Packages", folder / system / machine)
