"""What each stage of the kit does: stages.py STAGE OUT"""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from glm_server.base.errors import exit_on_refusal
from glm_server.bench.model.settings import BenchSettings
from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import Kind, Ops, load_ops
from glm_server.kernels.triton.runtime.graphs import capture
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead
from glm_server.model.decoder import Decoder
from glm_server.model.loading import Loader
from glm_server.model.standalone.paged_cache import PagedCache
from glm_server.model.standalone.scoring import logits_of, next_token_logprobs

_KIT = Path(__file__).resolve().parent
_PEERS = _KIT / "peers"
_ON_GPU = torch.cuda.is_available()
_DEVICE = torch.device("cuda:0" if _ON_GPU else "cpu")
# Bounds on the largest error of a logprob, and on the median. With its own choices, bf16's rounding
# flips some keys and experts, and each flip moves a logprob far.
_FP32, _BF16, _BF16_OWN_CHOICES = (1e-3, 1e-3), (0.4, 0.04), (10, 0.2)


def _tiny(ops: Ops, dtype: torch.dtype) -> Decoder:
    return Loader(open_model(_KIT / "tiny.gguf"), ops, _DEVICE, dtype, 1024).decoder()


def _errors(kind: Kind, dtype: torch.dtype, is_forced: bool) -> torch.Tensor:
    """If `is_forced`, each token uses the keys and experts that it did in transformers."""
    expected = torch.load(_KIT / "expected.pt", map_location=_DEVICE)
    replayed = {
        name: partial(lambda results, *_: next(results), itertools.cycle(results))
        for name, results in (expected["choices"] if is_forced else {}).items()
    }
    ops: Any = SimpleNamespace(**vars(load_ops(kind)) | replayed)
    run = partial(next_token_logprobs, _tiny(ops, dtype), expected["prompts"], expected["decoded"])
    if kind == "triton":  # on every core, instead of one by one as they are launched
        with recording(target := target_of(_DEVICE)) as launches:
            run()
        compile_ahead(launches, target.capability)
    return (torch.cat([torch.tensor(row) for row in run()]) - expected["logprobs"].cpu()).abs()


def logprobs(out: Path) -> bool:
    runs: list[tuple[Kind, torch.dtype, bool, tuple[float, float]]] = [
        ("torch", torch.float32, True, _FP32),
        ("torch", torch.bfloat16, True, _BF16),
        ("triton", torch.bfloat16, False, _BF16_OWN_CHOICES),
        ("triton", torch.bfloat16, True, _BF16),
    ]
    passed = True
    for kind, dtype, is_forced, (most, typical) in runs if _ON_GPU else runs[:2]:
        errors = _errors(kind, dtype, is_forced)
        passed &= bool(errors.max() < most and errors.median() < typical)
        print(
            f"{kind}, {dtype}, {'the same' if is_forced else 'its own'} keys and experts: largest "
            f"error {errors.max():.2g} (bound {most}), median {errors.median():.2g} ({typical})"
        )
    return passed


def _replay_equals_eager(decoder: Decoder, batch: int, cache_dtype: torch.dtype) -> bool:
    """Captured on zeros, as sglang does it, then replayed on other tokens at other positions."""
    cache = PagedCache(decoder, batch, 1024, cache_dtype, _DEVICE)
    cache.fill_at_random()
    ids, requests = (
        torch.zeros(batch, dtype=torch.int64, device=_DEVICE),
        torch.arange(batch, device=_DEVICE),
    )
    step = cache.step(requests, torch.zeros_like(ids))
    run = partial(logits_of, decoder, ids, step)
    run()
    graph, replayed = capture(run) if _ON_GPU else (None, None)
    for _ in range(20 if _ON_GPU else 1):
        ids.random_(500)
        step.slots.copy_(cache.step(requests, step.positions.random_(1024)).slots)
        if graph:
            graph.replay()
        if not torch.equal(run() if replayed is None else replayed, run()):
            return False
    return True


def replay(out: Path) -> bool:
    if not _ON_GPU:
        print("A CPU has no graphs, so two eager runs are compared.")
    decoder, passed = _tiny(load_ops("triton" if _ON_GPU else "torch"), torch.bfloat16), True
    for batch, cache_dtype in (1, torch.bfloat16), (5, torch.uint8), (32, torch.bfloat16):
        passed &= (same := _replay_equals_eager(decoder, batch, cache_dtype))
        print(f"batch {batch}, {cache_dtype} cache: {'equal' if same else 'DIFFERS'}")
    return passed


def _has_peers() -> bool:
    if not _PEERS.exists():
        print("This kit was built without --peers, so ours is timed alone.")
    return _PEERS.exists()


def bench_model(settings: BenchSettings, out: Path) -> bool:
    from glm_server.bench.model.run import run_benchmark

    if not _ON_GPU:
        settings = replace(settings, toy=True, batches=(1, 4), contexts=(128,), prompt=128)
    # llama.cpp uses the CUDA libraries that came with torch, unless the machine has its own.
    libraries = Path(torch.__file__).parents[1] / "nvidia/cu13/lib"
    os.environ["LD_LIBRARY_PATH"] = f"{os.environ.get('LD_LIBRARY_PATH', _KIT)}:{libraries}"
    with tempfile.TemporaryDirectory() as programs:
        if settings.tp == 1 and _has_peers():
            shutil.unpack_archive(_PEERS / "llama.cpp.tar.xz", programs)
            settings = replace(settings, llama_cpp=Path(programs))
        return bool(run_benchmark(replace(settings, out=out)).results)


def bench_kernels(out: Path) -> bool:
    from glm_server.bench.kernels.run import run_benchmark

    peers = (_PEERS / "gguf_kernels.so", _PEERS / "sparse_mla.py") if _has_peers() else ()
    return bool(run_benchmark([8], out, *peers).results)


def selfcheck(out: Path) -> bool:
    from glm_server.diagnostics.selftest.kernels import main

    return main() == 0


_BESIDE_LLAMA = BenchSettings(tp=1, layers=8, contexts=(8192,))
_STAGES: dict[str, Callable[[Path], bool]] = {
    "logprobs": logprobs,
    "replay": replay,
    "llama-iq2": partial(bench_model, _BESIDE_LLAMA),
    "llama-q4": partial(bench_model, replace(_BESIDE_LLAMA, mix="Q4_K")),
    "expert-ram": partial(bench_model, replace(_BESIDE_LLAMA, batches=(1, 4), expert_ram=32 << 30)),
    "rank-tp8": partial(bench_model, BenchSettings(tp=8)),
    "rank-tp4": partial(bench_model, BenchSettings(tp=4)),
    "rank-tp6": partial(bench_model, BenchSettings(tp=6, shards=6)),
    "kernels": bench_kernels,
    "selfcheck": selfcheck,
}

if __name__ == "__main__":
    with exit_on_refusal():
        sys.exit(0 if _STAGES[sys.argv[1]](Path(sys.argv[2], sys.argv[1])) else 1)
