"""The self-check, the benchmark and the tuner."""

import json
from importlib.metadata import version

import pytest
import torch

from glm_server.base.errors import Refusal
from glm_server.bench.kernels import run, workloads
from glm_server.bench.kernels.peers import Peers
from glm_server.bench.kernels.tune import fastest
from glm_server.bench.kernels.workloads import Workload
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.cli.bench_kernels import bench_kernels
from glm_server.diagnostics.selftest import kernels
from glm_server.diagnostics.selftest.kernel_cases import Sizes, all_cases
from glm_server.kernels.triton.matmul import tuned_tiles
from glm_server.kernels.triton.matmul.tile import Tile
from glm_server.kernels.triton.runtime.launch import Target, recording


@pytest.mark.parametrize("factor", [1, 1.02, torch.nan])
def test_the_self_check_reports_a_wrong_kernel(triton_ops, device, monkeypatch, factor):
    def one_case(*arguments):
        return [next(case for case in all_cases(*arguments) if case.name == "linear F32")]

    monkeypatch.setattr(kernels, "all_cases", one_case)
    monkeypatch.setattr(kernels, "compile_ahead", lambda *_: None)  # its workers start slowly
    right = triton_ops.linear
    monkeypatch.setattr(triton_ops, "linear", lambda x, parts: right(x, parts) * factor)
    assert [(it.name, it.passed) for it in kernels.run_checks(Sizes())] == [
        ("linear F32", factor == 1)
    ]


@pytest.mark.slow
def test_the_benchmark_runs_at_toy_size(device, monkeypatch, tmp_path):
    def toy_suite(bench, _tp):
        yield from bench.dense("toy", "Q8_0", (32,), 256, (1,))
        yield from bench.experts(("Q4_K", "Q5_K"), 8, 256, 256, (1,))
        yield from bench.attention(torch.uint8, 8, 32, (1,))
        yield bench.indexer(1, 128, 32)

    monkeypatch.setattr(workloads.Bench, "suite", toy_suite)
    monkeypatch.setattr(workloads, "copies_to_leave_cache", lambda *_: 1)
    monkeypatch.setattr(run, "find_peers", lambda *_: Peers())
    monkeypatch.setattr(run, "ceilings", lambda _: {"copy_gb_per_s": 1.0, "bf16_tflops": 1.0})
    bench_kernels(tp=[8], out=tmp_path)
    results = json.loads((tmp_path / "kernels.json").read_text())["results"]
    assert [it["name"].split()[0] for it in results] == ["toy", "experts", "attention", "indexer"]
    assert all(it["name"] in (tmp_path / "kernels.svg").read_text() for it in results)


@pytest.fixture
def tiles_file(triton_ops, tmp_path, monkeypatch):
    monkeypatch.setenv("GLM_SERVER_TILES", str(tmp_path / "new folder" / "tiles.json"))
    tuned_tiles._read.cache_clear()
    yield tuned_tiles.location()
    tuned_tiles._read.cache_clear()


def tile_in_use(ops, card):
    matrix = ops.allocate(QUANT_TYPES["Q8_0"], 1, 64, 1024, "meta")
    with recording(Target(card, 120, 188)) as launches:
        ops.linear(torch.empty(3, 1024, dtype=torch.bfloat16, device="meta"), [matrix])
    return launches[0].options["TILE"]


def test_a_tuned_tile_is_kept_for_its_own_card(triton_ops, tiles_file):
    usual, tuned = tile_in_use(triton_ops, "mine"), Tile(8, 2, stages=5)
    tuned_tiles.keep(Target("mine", 120, 188), {"dense 4: Q8_0 1x64x1024": tuned})
    tuned_tiles._read.cache_clear()
    assert tile_in_use(triton_ops, "mine") == tuned
    assert tile_in_use(triton_ops, "another") == usual


def test_a_file_of_tiles_from_the_first_release_still_opens(triton_ops, tiles_file):
    tile = {"tokens": 8, "warps": 2, "split": True, "repeats": 1, "stages": 1, "unroll": 2}
    tiles = {"dense 4: Q8_0 1x64x1024": tile | {"blocks": 1, "registers": 128}}
    tiles_file.parent.mkdir()
    tiles_file.write_text(json.dumps({f"mine, Triton {version('triton')}": tiles}))
    assert tile_in_use(triton_ops, "mine") == Tile(**tile, registers=128)


def test_split_k_keeps_its_name_in_the_file(triton_ops, tiles_file):
    stored = {"dense 4: Q8_0 1x64x1024": {"tokens": 8, "warps": 2, "shares": 4}}
    text = json.dumps({f"mine, Triton {version('triton')}": stored})
    tiles_file.parent.mkdir()
    tiles_file.write_text(text)
    assert tile_in_use(triton_ops, "mine") == Tile(8, 2, split_k=4)
    tuned_tiles.keep(Target("mine", 120, 188), {})
    assert json.loads(tiles_file.read_text()) == json.loads(text)


@pytest.mark.parametrize("text", ["{", "[]", '{"card": {"dense": {"colour": 1}}}'])
def test_a_broken_file_of_tiles_is_refused(triton_ops, tiles_file, text):
    tiles_file.parent.mkdir()
    tiles_file.write_text(text)
    with pytest.raises(Refusal, match="not a table of tiles"):
        tile_in_use(triton_ops, "mine")


def test_tuning_passes_over_a_wrong_tile_and_one_that_cannot_be_launched(
    triton_ops, device, tiles_file
):
    def tile():
        return tile_in_use(triton_ops, "mine")

    def time(workload):
        if tile().repeats == 2 and tile().split:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        return 1 if tile().stages == 4 else 2 if (tile().stages, tile().repeats) == (3, 2) else 3

    workload = Workload("dense", 3, [tile], lambda: float(tile().stages == 4), 0)
    (chosen,) = fastest(workload, time).values()
    assert (chosen.stages, chosen.repeats) == (3, 2)
