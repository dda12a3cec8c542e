"""Builds the simulator's two libraries and its hosts' files, once for each state of the sources."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from glm_server.base.locks import locked_folder
from tests.simulator import host
from tests.simulator.options import MOST_CARDS

_HERE = Path(__file__).parent
ROOT = _HERE.parents[1]
FOLDER = ROOT / ".tools/simulator"
_NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
_CUDA_FLAGS = "-O1", f"-I{_NVIDIA}/cu13/include", f"-I{_NVIDIA}/nccl/include"
_PTX_FLAGS = (
    *("-O3", "-march=native", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_CUDA_NAMES = "libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libnccl.so.2"
_CUDA_NOT_SUPPORTED, _NCCL_INVALID_USAGE = 801, 5


def libraries():
    return _built("cuda", _build_cuda) / "library.so", ptx_library()


@functools.cache
def ptx_library():
    return _built("ptx", _build_ptx) / "library.so"


def hosts():
    """A folder for each count of cards."""

    def write(folder):
        for count in range(1, MOST_CARDS + 1):
            host.write_tree(folder / str(count), host.healthy_files(count))

    return _once("hosts", [Path(host.__file__)], write)


def _built(name, build):
    return _once(name, sorted((_HERE / name / "native").iterdir()), build)


def _once(name, sources, build):
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, [Path(__file__), *sources])))
    folder = FOLDER / f"{name}-{digest.hexdigest()[:12]}"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with locked_folder(FOLDER):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
            draft.mkdir()
            build(draft)
            draft.rename(folder)
    return folder


def _compile(units, flags, folder):
    if not shutil.which("g++"):
        sys.exit("simulator: g++ is missing\n  fix: install version 12 or later")
    print(f"simulator: building {units[0].parent.relative_to(ROOT)}", file=sys.stderr)

    def compile_one(unit):
        output = folder / f"{unit.stem}.o"
        subprocess.run(["g++", "-std=c++20", "-fPIC", *flags, "-c", unit, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, units))
    link = ["g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", folder / "library.so"]
    subprocess.run(link, check=True)


def _build_ptx(folder):
    _compile(sorted(_HERE.glob("ptx/native/*.cpp")), _PTX_FLAGS, folder)


def _build_cuda(folder):
    # A library that links to the driver or to NCCL loads only if each of its calls exists.
    (unsupported := folder / "unsupported.cpp").write_text(
        _failing_calls("cu13/include/cuda.h", r"\bcu[A-Z]\w+", _CUDA_NOT_SUPPORTED)
        + _failing_calls("nccl/include/nccl.h", r"\bnccl[A-Z][A-Za-z]+(?=\()", _NCCL_INVALID_USAGE)
    )
    _compile([*sorted(_HERE.glob("cuda/native/*.cpp")), unsupported], _CUDA_FLAGS, folder)
    for name in _CUDA_NAMES:
        (folder / name).symlink_to("library.so")


def _failing_calls(header, pattern, status):
    names = sorted(set(re.findall(pattern, (_NVIDIA / header).read_text())))
    return "".join(f'extern "C" [[gnu::weak]] int {it}() {{ return {status}; }}\n' for it in names)
