"""Each kernel against its reference on this card, and its graph replay against an eager run.

Needs only torch, Triton and `gguf`: python -m glm_server.diagnostics.selftest.kernels
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from glm_server.diagnostics.selftest.kernel_cases import CARD_SIZES, SMALL_SIZES, Case, all_cases
from glm_server.kernels.ops import load_ops
from glm_server.kernels.triton.runtime.graphs import capture
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def run_checks(device: torch.device | str) -> Iterator[Check]:
    """`device` is the current CUDA device, or the CPU under TRITON_INTERPRET=1."""
    device = torch.empty(0, device=device).device
    target = target_of(device)
    sizes = SMALL_SIZES if target.interpreted else CARD_SIZES
    # On the meta device, where no result can be read before a kernel has written it.
    with recording(target) as launches:
        for case in all_cases(torch.device("meta"), sizes):
            case.run(load_ops("triton"), *case.make_inputs())
    if not target.interpreted:
        compile_ahead(launches, target.capability)
    torch.manual_seed(0)
    for case in all_cases(device, sizes):
        try:
            yield _check(case, replay=not target.interpreted)
        except Exception as error:  # the report must still name the kernel, and go on
            yield Check(case.name, False, f"{type(error).__name__}: {error}")


def _check(case: Case, replay: bool) -> Check:
    inputs = case.make_inputs()
    result = case.run(load_ops("triton"), *inputs)
    error = case.error(result, case.run(load_ops("torch"), *inputs))
    passed, detail = error <= case.tolerance, f"error {error:.1e}, at most {case.tolerance:.0e}"
    if not replay:
        return Check(case.name, passed, detail)
    same = _replay_equals_eager(case, inputs)
    return Check(case.name, passed and same, f"{detail}; replay {'equal' if same else 'DIFFERS'}")


def _replay_equals_eager(case: Case, inputs: tuple[torch.Tensor, ...]) -> bool:
    """On other inputs than it was captured with."""
    ops = load_ops("triton")
    graph, replayed = capture(lambda: case.run(ops, *inputs))
    for old, new in zip(inputs, case.make_inputs(), strict=True):
        old.copy_(new)
    replayed.fill_(77)
    graph.replay()
    return torch.equal(replayed, case.run(ops, *inputs))


def main() -> int:
    failures = 0
    for check in run_checks("cuda" if torch.cuda.is_available() else "cpu"):
        print("ok  " if check.passed else "FAIL", f"{check.name}: {check.detail}", flush=True)
        failures += not check.passed
    print(f"{failures} failed")
    return 1 if failures else 0
