"""`glm-server doctor`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable

import typer

from glm_server.cli import options
from glm_server.diagnostics.doctor.checks import run_checks
from glm_server.diagnostics.finding import Finding
from glm_server.machine.service import adopt_gpu_variables


def doctor(as_json: options.AsJson = False) -> None:
    """Check this host. Each failure names its remedy, and makes the exit status 1."""
    adopt_gpu_variables()
    raise typer.Exit(report(run_checks(), as_json))


def report(findings: Iterable[Finding], as_json: bool) -> int:
    """Prints each finding as it arrives, or all at the end as JSON. Returns the exit status."""
    seen = []
    for finding in findings:
        seen.append(finding)
        if not as_json:
            print(finding, flush=True)
    passed = all(finding.status != "fail" for finding in seen)
    if as_json:
        print(json.dumps({"ok": passed, "checks": list(map(dataclasses.asdict, seen))}, indent=2))
    return 0 if passed else 1
