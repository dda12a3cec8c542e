"""`glm-server selftest`."""

from __future__ import annotations

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from glm_server.checkpoint.local import servable
from glm_server.cli import options
from glm_server.cli.doctor import report
from glm_server.demo import DEMO_MODEL
from glm_server.errors import Refusal
from glm_server.host.admission import Machine
from glm_server.host.selftest import check_demo, check_kernels, describe
from glm_server.hub.source import locate
from glm_server.planning.budget import Workload
from glm_server.settings import cache_folder


def selftest(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Its plan sets the split; it is not downloaded."),
    ] = None,
    tp: options.Tp = None,
    device: options.Device = "auto",
    kv_cache_dtype: options.CacheDtype = "auto",
    mtp: options.Mtp = False,
    ram_cache: Annotated[
        bool, typer.Option("--ram-cache", help="Test the second cache tier too.")
    ] = False,
    report_file: Annotated[
        Path | None, typer.Option("--report", help="Where to write the report.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test each kernel and its graph replay, then serve the demo. Exits with 1 on a failure."""
    machine = Machine.detect(device)
    checked = servable(locate(model or str(DEMO_MODEL)).read_headers())
    planned = machine.plan(checked, Workload(tp=tp, mtp=mtp), only_free=False)
    flags = [f"--device={device}", f"--tp={planned.tp}", f"--pp={min(planned.pp, 2)}"]
    flags += [f"--kv-cache-dtype={kv_cache_dtype}", "--context=8k", "--max-running-requests=8"]
    flags += ["--mtp"] * mtp
    path = report_file or cache_folder() / "selftest.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise Refusal(path, f"cannot be written: {error.strerror}", "give --report") from None

    findings = itertools.chain(check_kernels(machine), check_demo(flags, second_tier=ram_cache))
    shown, kept = itertools.tee(findings)
    status = report(shown, as_json)
    path.write_text("\n".join([*describe(machine), "", *map(str, kept), ""]))
    print(f"{'FAILED' if status else 'Passed'}. The report is {path}", file=sys.stderr)
    raise typer.Exit(status)
