"""`glm-server selftest`."""

from __future__ import annotations

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from glm_server.base.environment import cache_folder
from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import servable
from glm_server.cli import options
from glm_server.cli.doctor import report
from glm_server.demo.lines import DEMO_MODEL
from glm_server.hub.source import locate
from glm_server.serving.admission import Machine
from glm_server.serving.checks.selftest import check_demo, check_kernels, describe
from glm_server.serving.settings import Settings


@options.with_settings(
    "tp", "device", "kv_cache_dtype", "mtp", "cache_shards", "expert_ram", "expert_slots"
)
def selftest(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Its plan sets the split; it is not downloaded."),
    ] = None,
    *,
    settings: Settings,
    ram_cache: Annotated[
        bool, typer.Option("--ram-cache", help="Test the second cache tier too.")
    ] = False,
    report_file: Annotated[
        Path | None, typer.Option("--report", help="Where to write the report.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test each kernel and its graph replay, then serve the demo. Exits with 1 on a failure."""
    machine = Machine.detect(settings.device)
    checked = servable(locate(model or str(DEMO_MODEL)).read_headers())
    planned = machine.plan(checked, settings.workload(on_cpu=not machine.gpus), only_free=False)
    settings = replace(settings, cache_shards=planned.shards if planned.shards > 1 else None)
    if settings.expert_ram:  # too few for the demo, so that it evicts and spills
        settings = replace(settings, expert_slots=min(settings.expert_slots or 2, 4))
    small = replace(
        settings, tp=planned.tp, pp=min(planned.pp, 2), context="8k", max_running_requests=8
    )
    path = report_file or cache_folder() / "selftest.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise Refusal(path, f"cannot be written: {error.strerror}", "give --report") from None

    findings = itertools.chain(check_kernels(machine), check_demo(small, second_tier=ram_cache))
    shown, kept = itertools.tee(findings)
    status = report(shown, as_json)
    path.write_text("\n".join([*describe(machine), "", *map(str, kept), ""]))
    print(f"{'FAILED' if status else 'Passed'}. The report is {path}", file=sys.stderr)
    raise typer.Exit(status)
