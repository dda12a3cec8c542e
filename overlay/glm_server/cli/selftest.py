"""`glm-server selftest`."""

from __future__ import annotations

import itertools
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from glm_server.base.environment import cache_folder
from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import servable
from glm_server.cli import options
from glm_server.cli.doctor import report
from glm_server.demo.lines import DEMO_MODEL
from glm_server.diagnostics.selftest.demo_setup import DemoSetup
from glm_server.diagnostics.selftest.run import check_demo, check_kernels, describe
from glm_server.hub.source import locate
from glm_server.machine.service import adopt_gpu_variables
from glm_server.serving.memory_check import Machine
from glm_server.serving.settings import Settings

_NUMBER_AND_UNIT = re.compile(r"\s*[\d.,]+\s*[a-zA-Z]{0,3}\s*")


class SelftestCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Accepts --ram-cache without a size, since `selftest` sizes the demo's cache itself."""
        sized = [
            "--ram-cache=1GiB"
            if it == "--ram-cache" and not _NUMBER_AND_UNIT.fullmatch(after)
            else it
            for it, after in itertools.pairwise([*args, ""])
        ]
        return super().parse_args(ctx, sized)


@options.with_settings()
def selftest(
    words: options.Words = None,
    *,
    settings: Settings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the arguments that the demo would get.")
    ] = False,
    report_file: Annotated[
        Path | None, typer.Option("--report", help="Where to write the report.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Test each kernel, then serve the demo as `serve` would serve MODEL with these arguments.

    MODEL is not downloaded. Exits with 1 on a failure.
    """
    adopt_gpu_variables()
    name, sglang_flags = options.model_and_flags(words)
    machine = Machine.detect(settings.device)
    model = servable(locate(name or str(DEMO_MODEL)).read_headers(), settings.index_sharing)
    setup = DemoSetup.of(model, sglang_flags, settings, machine)
    if dry_run:
        print(shlex.join(setup.arguments))
        return
    path = report_file or cache_folder() / "selftest.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise Refusal(path, f"cannot be written: {error.strerror}", "give --report") from None

    findings = itertools.chain(check_kernels(machine), check_demo(setup))
    shown, kept = itertools.tee(findings)
    status = report(shown, as_json)
    path.write_text("\n".join([*describe(machine), "", *map(str, kept), ""]))
    print(f"{'FAILED' if status else 'Passed'}. The report is {path}", file=sys.stderr)
    raise typer.Exit(status)
