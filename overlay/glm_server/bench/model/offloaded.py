"""Times steps with the experts in RAM: with no miss, with random tokens, and a prefill."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from glm_server.bench.model import steps
from glm_server.bench.model.settings import Case
from glm_server.bench.timing import microseconds
from glm_server.kernels.triton.runtime.graphs import capture
from glm_server.model.decoder import Decoder
from glm_server.model.expert_ram import ExpertRam
from glm_server.model.offloaded_experts import OffloadedExperts
from glm_server.model.standalone.paged_cache import PagedCache

_FETCHED_EXPERTS = 8


@dataclass
class Offloaded:
    case: str
    routing: str
    hit_rate: float | None
    fetched_bytes: int  # in one step
    microseconds: float
    resident_microseconds: float | None = None
    llama_cpp_microseconds: float | None = None

    def __str__(self) -> str:
        rate = "-" if self.hit_rate is None else f"{self.hit_rate:.0%}"
        others = self.resident_microseconds, self.llama_cpp_microseconds
        resident, llama = (f"{it / self.microseconds:.2f}" if it else "-" for it in others)
        sizes = f"{self.fetched_bytes / 1e6:12.1f}{self.microseconds / 1e3:10.3f}"
        return f"{self.case:22}{self.routing:15}{rate:>5}{sizes}{resident:>12}{llama:>13}"


HEADING = f"{'hits':>42}{'MB fetched':>12}{'ms':>10}{'x resident':>12}{'x llama.cpp':>13}"


def copy_rates(decoder: Decoder, layer: OffloadedExperts) -> dict[str, float]:
    """In GB/s: our fetch of missed experts, and the copy engine on as many bytes."""
    count, device = min(_FETCHED_EXPERTS, layer.count), layer.slots.device
    size = count * sum(layer.sizes)
    target = torch.empty(size, dtype=torch.uint8, device=device)
    pairs = [(count, 0), *((layer.count - 1 - n, n) for n in range(count))]
    copies = torch.tensor(pairs, dtype=torch.int32, device=device)
    ways: dict[str, Callable[[], object]] = {
        "fetch_gb_per_s": partial(decoder.ops.copy_experts, copies, layer.ram, target, layer.sizes),
        "host_copy_gb_per_s": partial(target.copy_, layer.ram[:size], non_blocking=True),
    }
    return {name: size / microseconds([way], device) / 1e3 for name, way in ways.items()}


def time_offloaded(decoder: Decoder, case: Case, device: torch.device) -> list[Offloaded]:
    ram, on_gpu = decoder.expert_ram, device.type == "cuda"
    assert ram and decoder.head
    buffers = max(steps.fits(case, device), 1)
    cache = PagedCache(decoder, max(case.batch, 1), case.context, torch.bfloat16, device, buffers)
    cache.fill_at_random()
    work = steps.work_for(decoder, case, cache)
    run: Callable[[], object] = partial(work, decoder)
    run()
    if not case.batch:
        return [_timed(case, "a prompt", ram, run, lambda: None, 3 if on_gpu else 1)]
    if on_gpu:
        run = capture(run)[0].replay
    same = _timed(case, "same tokens", ram, run, lambda: None, 15 if on_gpu else 1)
    draw = partial(work.ids.random_, decoder.head.matrix.rows // 2)
    _timed(case, "", ram, run, draw, 100 // case.batch + 1 if on_gpu else 1)  # fills the slots
    return [same, _timed(case, "random tokens", ram, run, draw, 30 if on_gpu else 2)]


def _timed(
    case: Case,
    routing: str,
    ram: ExpertRam,
    run: Callable[[], object],
    between: Callable[[], object],
    repeats: int,
) -> Offloaded:
    steps.wall_time(between)  # waits for the card, which updates the hit counts
    before, times = ram.traffic(), []
    for _ in range(repeats):
        between()
        times.append(steps.wall_time(run))
    moved = ram.traffic() - before
    fetched = moved.fetched_bytes // repeats
    return Offloaded(str(case), routing, moved.hit_rate, fetched, statistics.mean(times))
