"""`glm-server bench kernels`: time the kernels on this GPU, or tune their tiles for it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from glm_server.base.errors import Refusal
from glm_server.checkpoint.quant_types import QUANT_TYPES

_SPLITS = 1, 2, 4, 8


def bench_kernels(
    tp: Annotated[
        list[int] | None, typer.Option(help="A rank's share of the model; by default 4 and 8.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A folder for kernels.json and kernels.svg.", file_okay=False),
    ] = None,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE", help="First try other tiles for this type; keep faster ones."),
    ] = None,
) -> None:
    """Check each kernel at GLM-5's sizes, then time it beside sglang's and cuBLAS."""
    ranks = tp or [4, 8]
    for size in set(ranks) - set(_SPLITS):
        raise Refusal(f"--tp {size}", "not a split of GLM-5", "use 1, 2, 4 or 8")
    for name in set(tune or []) - set(QUANT_TYPES):
        raise Refusal(f"--tune {name}", "not a known type", f"use {', '.join(QUANT_TYPES)}")

    from glm_server.bench.kernels.run import run_benchmark
    from glm_server.bench.kernels.tune import tune_tiles
    from glm_server.bench.plot import save_bar_chart

    if tune:
        tune_tiles(tune, ranks)
    report = run_benchmark(ranks, out)
    if out:
        save_bar_chart(out / "kernels.svg", *report.chart())
