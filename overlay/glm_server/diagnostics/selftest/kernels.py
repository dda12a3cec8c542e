"""Each kernel against its reference on this card, and its graph replay against an eager run.

Needs only torch, Triton and `gguf`: python -m glm_server.diagnostics.selftest.kernels
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from glm_server.base.errors import Refusal, exit_on_refusal
from glm_server.diagnostics.selftest.kernel_cases import CARD_SIZES, Case, Sizes, all_cases
from glm_server.kernels.ops import load_ops
from glm_server.kernels.triton.runtime.graphs import capture
from glm_server.kernels.triton.runtime.launch import recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def run_checks(sizes: Sizes) -> Iterator[Check]:
    """On the current CUDA device."""
    device = torch.device("cuda", torch.cuda.current_device())
    target = target_of(device)
    # Recorded on meta tensors, since a recorded launch leaves its results unwritten.
    with recording(target) as launches:
        for case in all_cases(torch.device("meta"), sizes):
            case.run(load_ops("triton"), *case.make_inputs())
    compile_ahead(launches, target.capability)
    torch.manual_seed(0)
    for case in all_cases(device, sizes):
        try:
            yield _check(case)
        except Exception as error:  # the report must still name the kernel, and go on
            yield Check(case.name, False, f"{type(error).__name__}: {error}")


def _check(case: Case) -> Check:
    inputs = case.make_inputs()
    result = case.run(load_ops("triton"), *inputs)
    error = case.error(result, case.run(load_ops("torch"), *inputs))
    passed, detail = error <= case.tolerance, f"error {error:.1e}, at most {case.tolerance:.0e}"
    same = _replay_equals_eager(case, inputs)
    return Check(case.name, passed and same, f"{detail}; replay {'equal' if same else 'DIFFERS'}")


def _replay_equals_eager(case: Case, inputs: tuple[torch.Tensor, ...]) -> bool:
    """The graph is replayed on other inputs than it was captured with."""
    ops = load_ops("triton")
    graph, replayed = capture(lambda: case.run(ops, *inputs))
    for old, new in zip(inputs, case.make_inputs(), strict=True):
        old.copy_(new)
    replayed.fill_(77)
    graph.replay()
    return torch.equal(replayed, case.run(ops, *inputs))


def main() -> int:
    if not torch.cuda.is_available():
        raise Refusal(
            "the kernels' self-check", "there is no CUDA device", "run it on the GPU host"
        )
    failures = 0
    for check in run_checks(CARD_SIZES):
        print("ok  " if check.passed else "FAIL", f"{check.name}: {check.detail}", flush=True)
        failures += not check.passed
    print(f"{failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    with exit_on_refusal():
        raise SystemExit(main())
