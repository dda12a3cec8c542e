"""Times the loader against a plain read of the same file: python -m benchmarks.loading [FOLDER]

It writes the first layers of GLM-5.2 with random bytes, and drops them from the page cache before
each run. The targets are 80% of that rate, and under 2 GB of host memory. It needs no
sglang; where there is one, its GGUF iterator is timed too.
"""

from __future__ import annotations

import os
import re
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import PackedMatrix, load_ops
from glm_server.model.disk_reader import chunks_of, stream
from glm_server.model.matrices import read_matrices
from glm_server.planning.placement import Placement, place
from synthetic.hollow import write_hollow
from synthetic.hollow_safetensors import write_hollow_nvfp4

LAYERS, RUNS = range(3, 5), 5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _anonymous_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return sum(int(size) << 10 for size in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))


def _load(placements: list[Placement]) -> int:
    """Returns the most host memory in use beyond the weights."""
    ops = load_ops("triton" if DEVICE.type == "cuda" else "torch")
    before, peak = _anonymous_bytes(), 0
    kept: list[PackedMatrix] = []
    for _, matrices in read_matrices(placements, ops, DEVICE, lambda _: None):
        kept += matrices
        peak = max(peak, _anonymous_bytes() - before)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
        return peak
    return peak - sum(matrix.nbytes for matrix in kept)


def _stage(placements: list[Placement]) -> None:
    """All but the copy into the weights, which on a CPU is bound by faults on fresh pages."""
    chunks = (chunk for p in placements for part in p.slices for chunk in chunks_of(part))
    deque(stream(chunks, DEVICE), maxlen=0)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _sglangs_iterator(path: Path, names: list[str]) -> Callable[[], object]:
    from sglang.srt.model_loader.weight_utils import gguf_quant_weights_iterator

    weights = gguf_quant_weights_iterator(str(path), {name: name for name in names})
    # It reads the header and yields every type first, which is not timed.
    next(name for name, _ in weights if not name.endswith("type"))
    return lambda: next(name for name, _ in weights if f"layers.{LAYERS.stop}." in name)


def _plain_read(path: Path, start: int, stop: int) -> None:
    buffer = memoryview(bytearray(32 << 20))
    with path.open("rb", buffering=0) as file:
        for offset in range(start, stop, len(buffer)):
            os.preadv(file.fileno(), [buffer[: stop - offset]], offset)


def _cold_seconds(path: Path, run: Callable[[], object]) -> float:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _report_nvfp4(folder: Path) -> None:
    """Its weights are holes, so this times putting blocks together, and not the disk."""
    before = _anonymous_bytes()
    placements = place(open_model(write_hollow_nvfp4(folder)), 8, 0, LAYERS)
    extra = _anonymous_bytes() - before + _load(placements)
    start = time.perf_counter()
    _stage(placements)
    size = sum(part.file_bytes for each in placements for part in each.slices)
    rate = size / 1e9 / (time.perf_counter() - start)
    print(f"NVFP4, one rank of 8: {rate:.2f} GB/s, and {extra / 1e9:.2f} GB of host memory")


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        _report_nvfp4(Path(folder, "nvfp4"))
        path = write_hollow(Path(folder), tensors_per_shard=0)
        model = open_model(path)
        tensors = [part.tensor for p in place(model, layers=LAYERS) for part in p.slices]
        start, stop = min(t.offset for t in tensors), max(t.offset + t.bytes for t in tensors)
        noise = np.random.default_rng(0).bytes(64 << 20)
        with path.open("r+b") as file:
            for offset in range(start, stop, len(noise)):
                os.pwrite(file.fileno(), noise[: stop - offset], offset)
            os.fsync(file.fileno())

        name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the CPU"
        gigabytes, extra = (stop - start) / 1e9, _load(place(model, layers=LAYERS))
        print(f"{gigabytes:.1f} GB onto {name}; {extra / 1e9:.2f} GB of host memory beside them")

        def compare(label: str, run: Callable[[], object], runs: int = RUNS) -> None:
            # In turns, since a disk's rate drifts.
            works = partial(_plain_read, path, start, stop), run
            pairs = [[_cold_seconds(path, work) for work in works] for _ in range(runs)]
            shares = sorted(plain / ours for plain, ours in pairs)
            rate = gigabytes / statistics.median(plain for plain, _ in pairs)
            spread = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
            print(f"{label}: {spread} of a plain read's {rate:.1f} GB/s")

        for tp in (1, 8):
            placements = place(model, tp, 0, LAYERS)
            compare(f"one rank of {tp}, staged", partial(_stage, placements))
            compare(f"one rank of {tp}, loaded", partial(_load, placements))
        if find_spec("sglang"):
            compare("sglang's iterator", _sglangs_iterator(path, [t.name for t in tensors]), 1)


if __name__ == "__main__":
    main()
