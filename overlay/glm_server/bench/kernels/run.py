"""Checks each workload's result, times it beside its peers, and reports."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import triton

from glm_server.base.errors import Refusal
from glm_server.bench.kernels.peers import Peers, find_peers
from glm_server.bench.kernels.workloads import Bench, Workload
from glm_server.bench.plot import bar_chart
from glm_server.bench.timing import ceilings, microseconds
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead

MOST_ERROR = 1e-2


@dataclass(frozen=True)
class Result:
    name: str
    tokens: int
    microseconds: float
    share_of_copy_bandwidth: float
    speedups: dict[str, float]  # a peer's time over ours
    error: float


def run_benchmark(
    ranks: Sequence[int],
    out: Path | None = None,
    gguf_library: Path | None = None,
    sparse_mla_file: Path | None = None,
) -> list[Result]:
    """`ranks` are tensor-parallel sizes. Under the interpreter it runs toy sizes instead."""
    device = bench_device()
    if out:
        make_folder(out)
    target = target_of(device)
    peers = Peers() if target.interpreted else find_peers(gguf_library, sparse_mla_file)
    bench = Bench(device, peers)

    def suite() -> Iterator[Workload]:
        seen = set()
        for workload in bench.toy_suite() if target.interpreted else _each_rank(bench, ranks):
            if (workload.name, workload.tokens) not in seen:
                seen.add((workload.name, workload.tokens))
                yield workload

    if not target.interpreted:
        _compile_for(suite, device)
    limits = ceilings(device)
    print(
        f"{target.name}, torch {torch.__version__}, Triton {triton.__version__}: copy "
        f"{limits['copy_gb_per_s']:.0f} GB/s, bf16 matmul {limits['bf16_tflops']:.0f} TFLOPS"
    )
    print(f"{'':44}{'tokens':>7}{'us':>10}{'of copy':>9}{'x sglang':>10}{'x cuBLAS':>10}")
    torch.manual_seed(0)
    machine = {"card": target.name, "torch": torch.__version__, "triton": triton.__version__}
    results = []
    for workload in suite():
        results.append(_measure(workload, device, limits["copy_gb_per_s"]))
        print(_line(results[-1]), flush=True)
        if out:
            _write(out, machine | limits, results)
    return results


def make_folder(out: Path) -> None:
    """Before the timings, so that none is lost."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise Refusal(out, f"cannot be written: {error.strerror}", "choose another --out") from None


def bench_device() -> torch.device:
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        remedy = "run it on the GPU host; TRITON_INTERPRET=1 runs toy sizes here"
        raise Refusal("bench kernels", "there is no CUDA device", remedy)
    return torch.device("cuda", torch.cuda.current_device())


def _each_rank(bench: Bench, ranks: Sequence[int]) -> Iterator[Workload]:
    for tp in ranks:
        yield from bench.suite(tp)


def _compile_for(suite: Callable[[], Iterable[Workload]], device: torch.device) -> None:
    target = target_of(device)
    with recording(target) as launches:
        for workload in suite():
            workload.calls[0]()
    compile_ahead(launches, target.capability)


def _measure(workload: Workload, device: torch.device, copy_gb_per_s: float) -> Result:
    error = workload.error()
    if not error <= MOST_ERROR:
        subject = f"{workload.name}, {workload.tokens} tokens"
        raise Refusal(subject, f"wrong result (error {error:.2g})", "report it with `selftest`")
    ours = microseconds(workload.calls, device)
    peers = {name: microseconds(calls, device) for name, calls in workload.peers().items() if calls}
    share = workload.least_bytes / ours / 1e3 / copy_gb_per_s
    speedups = {name: theirs / ours for name, theirs in peers.items()}
    return Result(workload.name, workload.tokens, ours, share, speedups, error)


def _line(result: Result) -> str:
    ratios = (result.speedups.get(peer) for peer in ("sglang", "cuBLAS"))
    return (
        f"{result.name:44}{result.tokens:7}{result.microseconds:10.1f}"
        f"{result.share_of_copy_bandwidth:9.0%}"
        + "".join(f"{ratio:10.2f}" if ratio else f"{'':10}" for ratio in ratios)
    )


def _write(out: Path, machine: dict[str, str | float], results: list[Result]) -> None:
    report = machine | {"results": [asdict(result) for result in results]}
    (out / "kernels.json").write_text(json.dumps(report, indent=1) + "\n")
    bars = [
        (f"{result.name}, {result.tokens} tokens", result.speedups["sglang"])
        for result in results
        if "sglang" in result.speedups
    ]
    title = f"Speed relative to sglang's kernels, {machine['card']}"
    if not bars:
        bars = [(f"{r.name}, {r.tokens} tokens", r.share_of_copy_bandwidth) for r in results]
        title = f"Speed relative to a copy of the same bytes, {machine['card']}"
    (out / "kernels.svg").write_text(bar_chart(title, bars))
