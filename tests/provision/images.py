"""What the rig needs from the network. For the images alone: python3 -m tests.provision.images"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMAGES = ROOT / ".tools/rig-2"
_BOOTS = "systemd,systemd-sysv,dbus,iproute2,ca-certificates"
_HOST = f"{_BOOTS},python3,python3-apt,openssh-server,sudo,lxc,uidmap,zstd,mount,libpam-systemd"
_HOST += ",python3-venv,build-essential"  # for bare metal
# What the playbook installs in the guest; the rig serves these from its own apt repository.
_GUEST_PACKAGES = "python3 python3-apt python3-venv python3-dev build-essential"
# These stay in the image, and also speed up what the playbook installs.
_DPKG = ("force-unsafe-io", *(f"path-exclude=/usr/share/{name}/*" for name in ("doc", "locale")))


def _run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def _root_file_system(suite, target, packages, *options):
    options += tuple(f"--dpkgopt={option}" for option in _DPKG)
    _run("mmdebstrap", "--quiet", "--variant=apt", f"--include={packages}", *options, suite, target)


def _build():
    if (IMAGES / "done").exists():
        return
    shutil.rmtree(IMAGES, ignore_errors=True)
    (IMAGES / "debs").mkdir(parents=True)
    download = f'chroot "$1" apt-get install -qq -d --no-install-recommends {_GUEST_PACKAGES}'
    keep = f'mv "$1"/var/cache/apt/archives/*.deb {IMAGES / "debs"}'
    hooks = [f"--customize-hook={hook}" for hook in (download, keep)]
    with ThreadPoolExecutor(1) as pool:
        guest = pool.submit(_root_file_system, "bookworm", IMAGES / "guest", _BOOTS, *hooks)
        _root_file_system("trixie", IMAGES / "host", _HOST)
        guest.result()
    # Trixie's Python is too new, and uv cannot fetch one here. Bookworm's runs there too.
    for package in (IMAGES / "debs").glob("*python3.11*.deb"):
        _run("dpkg-deb", "--extract", package, IMAGES / "python")
    _run("cp", "-a", IMAGES / "python/usr", IMAGES / "host")
    (IMAGES / "done").touch()


def _warm_caches():
    """The guest installs offline, from this machine's uv cache and a folder that holds uv."""
    (uv,) = re.findall(r"uv==[\d.]+", (ROOT / "bootstrap").read_text())
    _run("uv", "tool", "run", "-q", "pip", "download", "-q", "--dest", IMAGES / "wheels", uv)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        install = ["uv", "pip", "install", "-q", "--python-version=3.11", "--link-mode=symlink"]
        locked = "--no-deps", "--require-hashes", "-r", ROOT / "requirements.lock"
        _run(*install, "--target", folder, *locked)
        _run(*install, "--target", f"{folder}/build", "hatchling>=1.27,<2")


def require_tools() -> None:
    tools = ("mmdebstrap", "ssh", "dpkg-scanpackages", "ip", "zstd", "setfacl")
    if os.geteuid() or not all(map(shutil.which, tools)):
        packages = "mmdebstrap openssh-client dpkg-dev iproute2 zstd acl"
        sys.exit(f"the rig needs root, and: apt install {packages}")


def prepare() -> None:
    _build()
    _warm_caches()


if __name__ == "__main__":
    require_tools()
    _build()
