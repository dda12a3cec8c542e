"""The self-check, the benchmark and the tuner."""

import json
from importlib.metadata import version
from xml.etree import ElementTree

import pytest
import torch

from glm_server.base.errors import Refusal
from glm_server.checkpoint.quant_types import QUANT_TYPES


@pytest.mark.parametrize("fault", [lambda result: result * 1.02, lambda result: result * torch.nan])
def test_the_self_check_reports_a_wrong_kernel(triton_ops, device, monkeypatch, fault):
    from glm_server.diagnostics.selftest import kernel_cases, kernels

    cases = kernel_cases.all_cases(device, kernel_cases.SMALL_SIZES)
    case = next(case for case in cases if case.name == "linear F32")
    monkeypatch.setattr(kernels, "all_cases", lambda *_: [case])
    right = triton_ops.linear
    monkeypatch.setattr(triton_ops, "linear", lambda x, parts: fault(right(x, parts)))
    assert [(check.name, check.passed) for check in kernels.run_checks(device)] == [
        (case.name, False)
    ]


@pytest.mark.skipif(
    version("triton") < "3.7" and version("numpy") >= "2.4",
    reason="Triton 3.6's interpreter cannot run a loop with this numpy",
)
def test_the_benchmark_runs_at_toy_size(python, tmp_path):
    python("-m", "benchmarks.kernels", "--out", str(tmp_path), TRITON_INTERPRET="1")
    report = json.loads((tmp_path / "kernels.json").read_text())
    assert report["card"] == "interpreter"
    assert [each["name"].split()[0] for each in report["results"]] == [
        "toy",
        "experts",
        "attention",
        "indexer",
    ]
    assert len(ElementTree.parse(tmp_path / "kernels.svg").findall("{*}rect")) == 5


@pytest.fixture
def tiles_file(triton_ops, tmp_path, monkeypatch):
    from glm_server.kernels.triton.matmul import tuned_tiles

    monkeypatch.setenv("GLM_SERVER_TILES", str(tmp_path / "new folder" / "tiles.json"))
    tuned_tiles._read.cache_clear()
    yield tuned_tiles.location()
    tuned_tiles._read.cache_clear()


def tile_in_use(ops, card):
    from glm_server.kernels.triton.runtime.launch import Target, recording

    matrix = ops.allocate(QUANT_TYPES["Q8_0"], 1, 64, 1024, "meta")
    with recording(Target(card, 120, 188)) as launches:
        ops.linear(torch.empty(3, 1024, dtype=torch.bfloat16, device="meta"), [matrix])
    return launches[0].options["TILE"]


def test_a_tuned_tile_is_kept_for_its_own_card(triton_ops, tiles_file):
    from glm_server.kernels.triton.matmul import tuned_tiles
    from glm_server.kernels.triton.matmul.tile import Tile
    from glm_server.kernels.triton.runtime.launch import Target

    usual, tuned = tile_in_use(triton_ops, "mine"), Tile(8, 2, stages=5)
    tuned_tiles.keep(Target("mine", 120, 188), {"dense 4: Q8_0 1x64x1024": tuned})
    tuned_tiles._read.cache_clear()
    assert tile_in_use(triton_ops, "mine") == tuned
    assert tile_in_use(triton_ops, "another") == usual


def test_a_file_of_tiles_from_the_first_release_still_opens(triton_ops, tiles_file):
    from glm_server.kernels.triton.matmul.tile import Tile

    tile = {"tokens": 8, "warps": 2, "split": True, "repeats": 1, "stages": 1, "unroll": 2}
    tiles = {"dense 4: Q8_0 1x64x1024": tile | {"blocks": 1, "registers": 128}}
    tiles_file.parent.mkdir()
    tiles_file.write_text(json.dumps({f"mine, Triton {version('triton')}": tiles}))
    assert tile_in_use(triton_ops, "mine") == Tile(**tile, registers=128)


@pytest.mark.parametrize("text", ["{", "[]", '{"card": {"dense": {"colour": 1}}}'])
def test_a_broken_file_of_tiles_is_refused(triton_ops, tiles_file, text):
    tiles_file.parent.mkdir()
    tiles_file.write_text(text)
    with pytest.raises(Refusal, match="not a table of tiles"):
        tile_in_use(triton_ops, "mine")


def test_tuning_passes_over_a_wrong_tile_and_one_that_cannot_be_launched(
    triton_ops, device, tiles_file
):
    from glm_server.bench.kernels.tune import fastest
    from glm_server.bench.kernels.workloads import Workload

    def tile():
        return tile_in_use(triton_ops, "mine")

    def time(workload):
        if tile().repeats == 2 and tile().split:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        return 1 if tile().stages == 4 else 2 if (tile().stages, tile().repeats) == (3, 2) else 3

    workload = Workload("dense", 3, [tile], lambda: float(tile().stages == 4), 0)
    (chosen,) = fastest(workload, time).values()
    assert (chosen.stages, chosen.repeats) == (3, 2)
