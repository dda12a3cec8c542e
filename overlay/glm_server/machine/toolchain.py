"""Makes the pinned CUDA compiler usable by flashinfer and sglang, which compile at run time."""

from __future__ import annotations

import os
import platform
import sysconfig
from importlib import metadata
from pathlib import Path

import psutil

from glm_server.base.environment import cache_folder
from glm_server.base.errors import Refusal
from glm_server.base.installation import how_to_repair

_BYTES_PER_JOB = 6 << 30


def pinned_toolkit() -> Path:
    try:
        return Path(str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
    except metadata.PackageNotFoundError:
        raise Refusal("nvcc", "the pinned compiler is not installed", how_to_repair()) from None


def cuda_home() -> Path:
    # Each Python environment gets its own, since an upgrade is checked while the old release
    # serves.
    return cache_folder() / "cuda" / pinned_toolkit().as_posix().strip("/").replace("/", "-")[-200:]


def toolchain_environment() -> dict[str, str]:
    # A container may see all of its host's cores, and a job for each would exhaust its memory.
    jobs = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // _BYTES_PER_JOB, 16)
    path = [
        str(cuda_home() / "bin"),
        sysconfig.get_path("scripts"),
        os.environ.get("PATH", os.defpath),
    ]
    return {
        "CUDA_HOME": str(cuda_home()),
        "PATH": os.pathsep.join(path),
        "MAX_JOBS": os.environ.get("MAX_JOBS", str(max(jobs, 1))),
    }


def driver_library(root: Path) -> Path | None:
    """The 64-bit libcuda. Drivers install a 32-bit one too."""
    folders = f"usr/lib/{platform.machine()}-linux-gnu", "usr/lib64", "usr/lib"
    paths = (root / folder / "libcuda.so.1" for folder in folders)
    return next((path for path in paths if path.exists()), None)


def link_toolkit(root: Path = Path("/")) -> None:
    """Give the toolkit's wheels the layout of a system install, which is what linkers look for."""
    toolkit, home = pinned_toolkit(), cuda_home()
    links = {home / entry.name: entry for entry in toolkit.iterdir() if entry.name != "lib"}
    for library in (toolkit / "lib").iterdir():
        links[home / "lib64" / library.name] = library
        if ".so." in library.name:
            links[home / "lib64" / f"{library.name.partition('.so.')[0]}.so"] = library
    if driver := driver_library(root):
        links[home / "lib64" / "libcuda.so"] = driver
    links[home / "lib"] = home / "lib64"
    try:
        (home / "lib64").mkdir(parents=True, exist_ok=True)
        for link, target in links.items():
            if not link.is_symlink():
                link.symlink_to(target)
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to a folder that this user can write"
        raise Refusal(home, f"cannot be written: {error.strerror}", remedy) from None
