"""The results of `bench model`: a table, JSON and a plot."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from glm_server.bench.model.offloaded import HEADING, Offloaded
from glm_server.planning.sizes import format_bytes

_SHOWN_KERNELS = 14


@dataclass
class Result:
    case: str
    tokens: int
    microseconds: float
    least_bytes: int
    share_of_copy_bandwidth: float
    peak_bytes: int | None
    kernel_shares: dict[str, float]
    layer_microseconds: float | None = None  # what each further layer adds
    llama_cpp_microseconds: float | None = None
    llama_cpp_layer_microseconds: float | None = None

    @property
    def speedups(self) -> tuple[float | None, float | None]:
        """Over llama.cpp: of a whole step, and of a layer."""
        pairs = (
            (self.llama_cpp_microseconds, self.microseconds),
            (self.llama_cpp_layer_microseconds, self.layer_microseconds),
        )
        step, layer = (a / b if a and b and min(a, b) > 0 else None for a, b in pairs)
        return step, layer


@dataclass
class Report:
    setup: dict[str, Any]
    out: Path | None
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    offloaded: list[Offloaded] = field(default_factory=list)

    @property
    def title(self) -> str:
        setup = self.setup
        share = f"one rank of TP {setup['tp']}, no collectives" if setup["tp"] > 1 else "whole"
        share += f", {setup['shards']} cache shards" * (setup["shards"] > 1)
        size = "toy" if setup["toy"] else "GLM-5.2"
        return f"{setup['layers']} {size} layers ({share}), {setup['mix']} mix, {setup['card']}"

    def save(self) -> None:
        if not self.out or not self.results:
            return
        results = [
            asdict(each) | dict(zip(("speedup", "layer_speedup"), each.speedups, strict=True))
            for each in self.results
        ]
        report = {"version": 1, **self.setup, "results": results, "skipped": self.skipped}
        report["offloaded"] = list(map(asdict, self.offloaded))
        (self.out / "model.json").write_text(json.dumps(report, indent=1) + "\n")

    def chart(self) -> tuple[str, dict[str, float]]:
        """Its title, and the ratio that each bar shows."""
        bars = {each.case: ratio for each in self.results if (ratio := each.speedups[1])}
        title = "A layer's speed relative to llama.cpp" if bars else "Share of copy bandwidth"
        bars = bars or {each.case: each.share_of_copy_bandwidth for each in self.results}
        return f"{title}: {self.title}", bars

    def show(self) -> None:
        print("\nEach kernel's share of a step:")
        for each in self.results:
            shares = list(each.kernel_shares.items())[:_SHOWN_KERNELS]
            listed = ", ".join(f"{label} {share:.0%}" for label, share in shares)
            print(f"  {each.case}: {listed or 'needs a GPU that can be profiled'}")
        print(f"\n{self.title}")
        print(f"{'ms':>32}{'tokens/s':>10}{'of copy':>9}{'peak':>11}  x llama.cpp: step  layer")
        for each in self.results:
            step, layer = (f"{ratio:.2f}" if ratio else "-" for ratio in each.speedups)
            peak = format_bytes(each.peak_bytes) if each.peak_bytes else "-"
            print(
                f"{each.case:22}{each.microseconds / 1e3:10.3f}"
                f"{each.tokens / each.microseconds * 1e6:10.0f}{each.share_of_copy_bandwidth:9.0%}"
                f"{peak:>11}{step:>19}{layer:>7}"
            )
        for case, reason in self.skipped.items():
            print(f"{case:22}not run: {reason}")
        planned = format_bytes(self.setup["planned_bytes"])
        print(f"Peak memory leaves out the cache. For the same, the plan allows {planned}.")
        if self.offloaded:
            setup = self.setup
            fetch, copy = setup["fetch_gb_per_s"], setup["host_copy_gb_per_s"]
            print(
                f"\nWith the experts of {setup['expert_ram_layers']} layers in RAM, and "
                f"{setup['expert_slots']} slots for each. Misses are fetched at {fetch:.1f} GB/s, "
                f"which is {fetch / copy:.0%} of a plain copy."
            )
            print(HEADING, *self.offloaded, sep="\n")
