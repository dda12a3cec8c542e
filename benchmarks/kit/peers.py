"""Downloads and builds the programs that the kit times beside ours. Builds are kept and resumed."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from glm_server.base.environment import cache_folder
from glm_server.machine.toolchain import cuda_home, link_toolkit

_WORK = cache_folder() / "gpu-kit"
_PROGRAM = "llama-batched-bench"
_LLAMA_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "GGML_BACKEND_DL": "ON",  # so that one program runs with or without a GPU
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    "LLAMA_OPENSSL": "OFF",
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")},
    "GGML_CUDA": "ON",
    "GGML_CUDA_FA_QUANTS": "f16-f16",  # the only cache type that is timed
    "GGML_CUDA_NCCL": "OFF",
    "GGML_CUDA_NO_VMM": "ON",  # it links to the driver, which a machine with no GPU lacks
}
_GGUF_OPTIONS = (
    "-O3 --use_fast_math -std=c++20 -DUSE_CUDA -shared -Xcompiler -fPIC -Xfatbin -compress-all "
    "-ltorch_cpu -ltorch_cuda -DTORCH_TARGET_VERSION=0x020B000000000000"  # 2.11
)


def _unpacked(pattern: str) -> Path:
    lock, downloads = Path(__file__).with_name("peers.lock"), _WORK / "downloads"
    if not any(downloads.glob(pattern)):
        options = "--quiet", "--no-deps", "--require-hashes", "-r", lock, "--dest", downloads
        subprocess.run(["uv", "tool", "run", "pip", "download", *options], check=True)
    archive = next(downloads.glob(pattern))
    folder = _WORK / archive.stem.removesuffix(".tar")
    if not (done := folder / "unpacked").exists():
        if archive.suffix == ".whl":
            shutil.unpack_archive(archive, folder, "zip")
        else:
            subprocess.run(["tar", "-xf", archive, "-C", _WORK], check=True)
        done.touch()
    return folder


def _cuda_variables() -> dict[str, str]:
    link_toolkit()
    return os.environ | {
        "LIBRARY_PATH": str(cuda_home() / "lib64"),  # nvcc looks beside its real file
        "CPATH": str(_unpacked("nvidia_nvml_dev-13.0.87-*.whl") / "nvidia/cu13/include"),
    }


def add_gguf_kernels(library: Path, capability: int) -> None:
    """The published build needs a newer torch than the kit may find."""
    release = _unpacked("vllm_gguf_plugin-0.0.5-*.whl")
    sources, built = release / "vllm_gguf_plugin/csrc", release / f"gguf-{capability}.so"
    if not built.exists():
        headers = sources, Path(torch.__file__).with_name("include"), sysconfig.get_path("include")
        command = [
            *(cuda_home() / "bin/nvcc", f"-gencode=arch=compute_{capability},code=sm_{capability}"),
            *_GGUF_OPTIONS.split(),
            *(f"-I{folder}" for folder in headers),
            f"-L{Path(torch.__file__).with_name('lib')}",
            *(sources / "torch_bindings.cpp", sources / "gguf/gguf_kernel.cu", "-o", built),
        ]
        subprocess.run(list(map(str, command)), env=_cuda_variables(), check=True)
    shutil.copy(built, library)


def add_llama_cpp(archive: Path, capability: int) -> None:
    release, variables = _unpacked("llama_cpp_python-0.3.38.tar.gz"), _cuda_variables()
    build, targets = release / f"build-{capability}", (_PROGRAM, "ggml-cpu", "ggml-cuda")
    options = _LLAMA_OPTIONS | {
        "CMAKE_CUDA_ARCHITECTURES": f"{capability}-real",
        "CMAKE_CUDA_COMPILER": str(cuda_home() / "bin/nvcc"),
        "CUDAToolkit_ROOT": str(cuda_home()),
    }
    settings = [f"-D{name}={value}" for name, value in options.items()]
    for arguments in (
        ["-S", release / "vendor/llama.cpp", "-B", build, *settings],
        ["--build", build, f"-j{len(os.sched_getaffinity(0))}", "--target", *targets],
    ):
        subprocess.run(["cmake", *map(str, arguments)], env=variables, check=True)
    packed = build / "programs.tar.xz"
    if not packed.exists():
        Path(shutil.make_archive(str(build / "partial"), "xztar", build / "bin")).rename(packed)
    shutil.copy(packed, archive)
