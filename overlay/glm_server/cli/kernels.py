"""`glm-server kernels`: compile the kernels with no GPU, and report what they need."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer

from glm_server.base.errors import Refusal, refuse_if_any
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.diagnostics.kernel_report.architectures import ARCHITECTURES


def kernels(
    arch: Annotated[str, typer.Option(help=f"One of {', '.join(ARCHITECTURES)}.")] = "sm_120",
    every_tile: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE", help="Compile every tile for this type too, or for 'all'."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compile the kernels with no GPU. The first run takes minutes; later ones are cached."""
    if arch not in ARCHITECTURES:
        raise Refusal(
            f"--arch {arch}", "not a known architecture", f"use {', '.join(ARCHITECTURES)}"
        )
    types = list(QUANT_TYPES) if every_tile == ["all"] else every_tile or []
    for name in set(types) - set(QUANT_TYPES):
        raise Refusal(f"--every-tile {name}", "not a known type", f"use {', '.join(QUANT_TYPES)}")

    from glm_server.diagnostics.kernel_report.catalogue import compile_all

    limit = ARCHITECTURES[arch].shared_bytes
    reports = compile_all(ARCHITECTURES[arch], types)
    if as_json:
        print(json.dumps([asdict(report) for report in reports], indent=2))
    else:
        print("shared  registers  spills   mma  instr/weight  kernel")
        for report in reports:
            print(
                f"{report.shared_bytes:6}  {report.registers:9}  {report.spill_bytes:6}  "
                f"{report.tensor_core_ops:4}  {report.instructions_per_weight or '':12}  "
                f"{report.name}"
            )
    cause = f"needs more than the {limit} bytes of shared memory that {arch} has"
    remedy = "remove the tuned tiles, or report a bug"
    refuse_if_any(
        [Refusal(each.name, cause, remedy) for each in reports if each.shared_bytes > limit]
    )
