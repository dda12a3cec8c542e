"""Times one case: a decode step in a CUDA graph, or a prefill."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from glm_server.base.errors import Refusal
from glm_server.bench.model.profile import time_by_kernel
from glm_server.bench.model.settings import Case
from glm_server.bench.model.traffic import least_bytes
from glm_server.bench.timing import replay_times
from glm_server.kernels.triton.runtime.graphs import capture
from glm_server.kernels.triton.runtime.launch import KernelLaunch, recording, target_of
from glm_server.kernels.triton.runtime.precompile import compile_ahead
from glm_server.model.decoder import Decoder
from glm_server.model.standalone.paged_cache import PagedCache
from glm_server.model.standalone.scoring import logits_of
from glm_server.model.step import Step
from glm_server.planning.geometry import index_key_bytes, latent_bytes

_WORKSPACE_BYTES = 8 << 30
_CACHE_BYTES_PER_TOKEN = latent_bytes(torch.bfloat16.itemsize) + index_key_bytes()


@dataclass(frozen=True)
class Timing:
    microseconds: float
    least_bytes: int
    peak_bytes: int | None = None  # without the cache
    kernel_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    ids: Tensor
    step: Step
    wanted: slice

    def __call__(self, decoder: Decoder) -> Tensor:
        return logits_of(decoder, self.ids, self.step, self.wanted)


def work_for(decoder: Decoder, case: Case, cache: PagedCache) -> Work:
    assert decoder.head
    device = decoder.head.matrix.data.device
    ids = torch.randint(decoder.head.matrix.rows // 2, (case.tokens,), device=device)
    each = torch.arange(case.tokens, device=device)
    if case.batch:
        return Work(ids, cache.step(each, torch.full_like(each, case.context - 1)), slice(None))
    step, spans = cache.step(torch.zeros_like(each), each), [(case.tokens, case.tokens)]
    return Work(ids, replace(step, is_prefill=True, spans=spans), slice(-1, None))


def _launches(decoder: Decoder, work: Work) -> list[KernelLaunch]:
    with recording(target_of(work.ids.device)) as launches:
        work(decoder)
    return launches


def compile_for(decoder: Decoder, cases: list[Case], device: torch.device) -> None:
    launches = []
    for case in cases:
        cache = PagedCache(decoder, max(case.batch, 1), case.context, torch.bfloat16, device, 1)
        launches += _launches(decoder, work_for(decoder, case, cache))
        del cache
    compile_ahead(launches, target_of(device).capability)


def fits(case: Case, device: torch.device) -> int:
    """How many layers' caches fit. If few do, each is far larger than L2, so reusing is fair."""
    if device.type != "cuda":
        return 1
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info(device)[0] - _WORKSPACE_BYTES
    return max(room, 0) // (max(case.batch, 1) * case.context * _CACHE_BYTES_PER_TOKEN)


def time_case(decoder: Decoder, case: Case, device: torch.device, *depths: int) -> list[Timing]:
    """Times the whole decoder, and then only its first layers, for each of `depths`."""
    caches = max(fits(case, device), 1)  # loading the kernels may have used up the margin
    cache = PagedCache(decoder, max(case.batch, 1), case.context, torch.bfloat16, device, caches)
    cache.fill_at_random()
    work = work_for(decoder, case, cache)
    timings = []
    for depth in len(decoder.layers), *depths:
        some = replace(decoder, layers=decoder.layers[:depth])
        timing = Timing(0, least_bytes(some, work.step, work))
        if device.type == "cuda":
            timings.append(_on_gpu(some, case, work, timing, cache.nbytes))
        else:
            timings.append(replace(timing, microseconds=wall_time(partial(work, some))))
    return timings


def _on_gpu(decoder: Decoder, case: Case, work: Work, timing: Timing, cache_bytes: int) -> Timing:
    def eager() -> Tensor:
        return work(decoder)

    torch.cuda.reset_peak_memory_stats()
    expected = eager()
    peak = torch.cuda.max_memory_allocated() - cache_bytes
    run: Callable[[], object]
    if case.batch:
        graph, result = capture(eager)
        run, microseconds = graph.replay, statistics.median(replay_times(graph, 15))
    else:
        run, result = eager, eager()
        microseconds = statistics.median(wall_time(eager) for _ in range(3))
    if not torch.equal(result, expected):  # NaN fails this too
        raise Refusal(case, "a repeat gave other logits", "report it with `selftest`")
    shares = time_by_kernel(run, _launches(decoder, work))
    return replace(timing, microseconds=microseconds, peak_bytes=peak, kernel_shares=shares)


def wall_time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6
