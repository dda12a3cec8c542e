"""`bench model`: builds the model, times each case, and has llama.cpp do the same."""

from __future__ import annotations

import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton

from glm_server.base.errors import Refusal
from glm_server.bench.model import steps
from glm_server.bench.model.llama_cpp import time_llama_cpp
from glm_server.bench.model.offloaded import copy_rates, time_offloaded
from glm_server.bench.model.random_weights import fill_files, random_matrices
from glm_server.bench.model.report import Report, Result
from glm_server.bench.model.settings import BenchSettings
from glm_server.bench.model.sparse_file import write_set
from glm_server.bench.model.synthetic_gguf import SyntheticGguf, Table
from glm_server.bench.output import make_folder
from glm_server.bench.timing import ceilings
from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels.ops import load_ops
from glm_server.model.collectives import SingleRank
from glm_server.model.loading import Loader
from glm_server.planning.budget import Workload, budget_of
from glm_server.planning.offload import Offload, offloaded_layers
from glm_server.planning.sizes import GIB, format_bytes

# Left free beside the weights: one layer's cache for 128 requests of 128K, and a step's workspace.
_RESERVED_BYTES = 30 * GIB


def run_benchmark(settings: BenchSettings) -> Report:
    if not settings.toy and not torch.cuda.is_available():
        raise Refusal(
            "bench model", "there is no CUDA device", "run it on the GPU host, or add --toy"
        )
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    synthetic = _model_that_fits(settings, device)
    if settings.out:
        make_folder(settings.out)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=settings.scratch) as name:
        folder = Path(name)
        gguf = open_model(first := write_set(synthetic, folder))
        report = Report(_setup(settings, gguf, device), settings.out)
        setup = report.setup
        print(
            f"{report.title}: copy {setup['copy_gb_per_s']:.0f} GB/s, "
            f"bf16 matmul {setup['bf16_tflops']:.0f} TFLOPS",
            flush=True,
        )
        if settings.llama_cpp:
            _check_disk(gguf, folder)
            gguf = fill_files(gguf, device)
        half = synthetic.layers // 2 if settings.llama_cpp and not settings.expert_ram else 0
        _time_ours(settings, gguf, device, half, report)
        if settings.expert_ram:
            _time_offloaded(settings, gguf, device, report)
        elif settings.llama_cpp:
            torch.cuda.empty_cache()
            on_gpu = device.type == "cuda"
            whole = time_llama_cpp(settings.llama_cpp, first, settings.cases, on_gpu)
            ours = {result.case: result for result in report.results}
            results = {case: ours[str(case)] for case in whole if str(case) in ours}
            for case, result in results.items():
                result.llama_cpp_microseconds = whole[case]
            report.save()  # a time limit may cut the second run
            halved = write_set(replace(synthetic, layers=half), folder, longer=first)
            shorter = time_llama_cpp(settings.llama_cpp, halved, settings.cases, on_gpu)
            for case, result in results.items():
                per_layer = (whole[case] - shorter[case]) / (synthetic.layers - half)
                result.llama_cpp_layer_microseconds = per_layer
            report.save()
    report.show()
    return report


def _model_that_fits(settings: BenchSettings, device: torch.device) -> SyntheticGguf:
    """The whole model if it fits. Else only layers of experts, a quarter with an indexer."""
    whole = SyntheticGguf(settings.mix)
    if settings.toy:
        return replace(
            whole.as_toy(),
            layers=settings.layers or 8,
            dense_layers=0,
            expert_width=256 * (1 << (settings.tp - 1).bit_length()),
        )
    free = torch.cuda.mem_get_info(device)[0]
    # Splitting leaves a little of each layer on every rank.
    layer_bytes = _bytes_of(whole.layer(3)) // settings.tp + (32 << 20)
    fitting = (free - min(_RESERVED_BYTES, free // 2)) // layer_bytes
    if settings.layers and settings.layers * layer_bytes > free - 8 * GIB:
        cause = f"they need {format_bytes(settings.layers * layer_bytes)}, and room to work"
        raise Refusal(f"--layers {settings.layers}", cause, "leave it out")
    layers = settings.layers or (
        whole.layers if fitting >= whole.layers else max(fitting // 8 * 8, 2)
    )
    return whole if layers == whole.layers else replace(whole, layers=layers, dense_layers=0)


def _bytes_of(table: Table) -> int:
    return sum(QUANT_TYPES[quant].row_bytes(math.prod(shape)) for shape, quant in table.values())


def _check_disk(gguf: Checkpoint, folder: Path) -> None:
    needed, free = sum(each.bytes for each in gguf.tensors.values()), shutil.disk_usage(folder).free
    if needed > free:
        cause = f"has {format_bytes(free)} free, and llama.cpp's file takes {format_bytes(needed)}"
        raise Refusal(folder.parent, cause, "give --scratch a larger disk, or use fewer --layers")


def _setup(settings: BenchSettings, gguf: Checkpoint, device: torch.device) -> dict[str, object]:
    on_gpu, layers = device.type == "cuda", gguf.config.num_hidden_layers
    load = Workload(
        context=max(case.context for case in settings.cases),
        on_cpu=not on_gpu,
        repacked=on_gpu,
        prefill_chunk=settings.prompt,
        requests=max(settings.batches),
        shards=settings.shards,
    )
    budget = budget_of(gguf, load, settings.tp, range(layers), 0)
    return {
        "card": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "torch": torch.__version__,
        "triton": triton.__version__,
        **ceilings(device),
        **{name: getattr(settings, name) for name in ("mix", "tp", "shards", "toy")},
        "layers": layers,
        "collectives": False,
        "planned_bytes": budget.weights.bytes + budget.workspace,
    }


def _loader(settings: BenchSettings, gguf: Checkpoint, device: torch.device) -> Loader:
    ops = load_ops("triton" if device.type == "cuda" else "torch")
    longest = max(case.context for case in settings.cases)
    loader = Loader(gguf, ops, device, torch.bfloat16, longest, SingleRank(settings.tp))
    loader = replace(loader, shard_ranks=SingleRank(settings.shards))
    return loader if settings.llama_cpp else replace(loader, read=random_matrices)


def _time_offloaded(
    settings: BenchSettings, gguf: Checkpoint, device: torch.device, report: Report
) -> None:
    experts, on_gpu = gguf.config.n_routed_experts, device.type == "cuda"
    sizes = offloaded_layers(gguf, settings.tp, on_gpu, settings.expert_ram)
    offload = Offload(sizes, experts, min(settings.expert_slots or experts * 3 // 5, experts))
    if not sizes:
        raise Refusal("--expert-ram", "holds no layer's experts", "give more")
    loader = _loader(settings, gguf, device)
    decoder = replace(loader, offloaded_layers=list(sizes), expert_slots=offload.slots).decoder()
    assert decoder.expert_ram
    report.setup |= copy_rates(decoder, decoder.expert_ram.layers[0])
    report.setup |= {"expert_ram_layers": len(sizes), "expert_slots": offload.slots}
    resident = {result.case: result.microseconds for result in report.results}
    cases = [case for case in settings.cases if str(case) in resident]
    for row in (row for case in cases for row in time_offloaded(decoder, case, device)):
        report.offloaded.append(replace(row, resident_microseconds=resident[row.case]))
        report.save()
    del decoder
    if settings.llama_cpp:  # it gets as many whole layers as our experts' buffers would hold
        torch.cuda.empty_cache()
        on_cpu = max(len(sizes) - offload.card_bytes // max(sizes.values()), 0)
        flags = "--n-cpu-moe", str(report.setup.setdefault("n_cpu_moe", on_cpu))
        times = time_llama_cpp(settings.llama_cpp, Path(gguf.files[0]), cases, on_gpu, *flags)
        for row in report.offloaded:
            row.llama_cpp_microseconds = {str(case): it for case, it in times.items()}.get(row.case)
        report.save()


def _time_ours(
    settings: BenchSettings, gguf: Checkpoint, device: torch.device, half: int, report: Report
) -> None:
    decoder = _loader(settings, gguf, device).decoder()
    cases = [case for case in settings.cases if steps.fits(case, device)]
    report.skipped = {str(c): "its cache does not fit" for c in settings.cases if c not in cases}
    if device.type == "cuda":
        steps.compile_for(decoder, cases, device)
    for case in cases:
        whole, *shorter = steps.time_case(decoder, case, device, *[half] * (half > 0))
        share = whole.least_bytes / whole.microseconds / 1e3 / report.setup["copy_gb_per_s"]
        result = Result(str(case), case.tokens, share_of_copy_bandwidth=share, **vars(whole))
        for timing in shorter:
            more_layers = len(decoder.layers) - half
            result.layer_microseconds = (whole.microseconds - timing.microseconds) / more_layers
        report.results.append(result)
        report.save()
        print(f"{case}: {whole.microseconds / 1e3:.3f} ms", flush=True)
