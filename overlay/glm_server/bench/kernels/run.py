"""Checks each workload's result, times it beside its peers, and reports."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
import triton

from glm_server.base.errors import Refusal
from glm_server.bench.kernels.peers import find_peers
from glm_server.bench.kernels.workloads import Bench, Workload
from glm_server.bench.output import make_folder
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


@dataclass(frozen=True)
class Report:
    machine: dict[str, str | float]
    results: list[Result] = field(default_factory=list)

    def save(self, out: Path) -> None:
        report = self.machine | {"results": [asdict(result) for result in self.results]}
        (out / "kernels.json").write_text(json.dumps(report, indent=1) + "\n")

    def chart(self) -> tuple[str, dict[str, float]]:
        """Its title, and the ratio that each bar shows."""
        labelled = {f"{it.name}, {it.tokens} tokens": it for it in self.results}
        bars = {
            name: it.speedups["sglang"] for name, it in labelled.items() if "sglang" in it.speedups
        }
        peer = "sglang's kernels" if bars else "a copy of the same bytes"
        bars = bars or {name: it.share_of_copy_bandwidth for name, it in labelled.items()}
        return f"Speed relative to {peer}, {self.machine['card']}", bars


def run_benchmark(
    ranks: Sequence[int],
    out: Path | None = None,
    gguf_library: Path | None = None,
    sparse_mla_file: Path | None = None,
) -> Report:
    """`ranks` are tensor-parallel sizes."""
    device = bench_device()
    if out:
        make_folder(out)
    target = target_of(device)
    bench = Bench(device, find_peers(gguf_library, sparse_mla_file))

    def suite() -> Iterator[Workload]:
        seen = set()
        for workload in itertools.chain.from_iterable(map(bench.suite, ranks)):
            if (workload.name, workload.tokens) not in seen:
                seen.add((workload.name, workload.tokens))
                yield workload

    _compile_for(suite, device)
    limits = ceilings(device)
    print(
        f"{target.name}, torch {torch.__version__}, Triton {triton.__version__}: copy "
        f"{limits['copy_gb_per_s']:.0f} GB/s, bf16 matmul {limits['bf16_tflops']:.0f} TFLOPS"
    )
    print(f"{'':44}{'tokens':>7}{'us':>10}{'of copy':>9}{'x sglang':>10}{'x cuBLAS':>10}")
    torch.manual_seed(0)
    machine: dict[str, str | float] = {
        "card": target.name,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    report = Report(machine | limits)
    for workload in suite():
        report.results.append(result := _measure(workload, device, limits["copy_gb_per_s"]))
        print(_line(result), flush=True)
        if out:
            report.save(out)
    return report


def bench_device() -> torch.device:
    if not torch.cuda.is_available():
        raise Refusal("bench kernels", "there is no CUDA device", "run it on the GPU host")
    return torch.device("cuda", torch.cuda.current_device())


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
