"""`bench model`, at toy size."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from glm_server.bench.model.random_weights import fill_files
from glm_server.bench.model.run import run_benchmark
from glm_server.bench.model.settings import BenchSettings
from glm_server.bench.model.sparse_file import write_set
from glm_server.bench.model.synthetic_gguf import SyntheticGguf
from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.loading import Loader
from glm_server.model.standalone.scoring import next_token_logprobs
from tests.support.servers import assert_refused, run_cli

# Prints what llama-batched-bench does. A step takes 3 ms, and 1 ms for each layer's shard.
_LLAMA_CPP = """
import json, os, sys
option = dict(zip(sys.argv[1::2], sys.argv[2::2]))
layers = int(option["-m"][-10:-5]) - 2
assert all(os.path.exists(option["-m"].replace("00001", f"{n + 3:05}", 1)) for n in range(layers))
for batch in json.loads(f"[{option['-npl']}]"):
    steps, seconds = int(option["-ntg"]), (3 + layers) / 1000
    print(json.dumps({"pl": batch, "tg": steps, "t_tg": steps * seconds, "t_pp": 10 * seconds}))
"""


def test_it_reports_beside_llama_cpp(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text(f"#!{sys.executable}{_LLAMA_CPP}")
    program.chmod(0o755)
    flags = "--toy", "--layers", 2, "--batch", 1, "--prompt", 64, "--llama-cpp", tmp_path
    result = run_cli("bench", "model", *flags, "--out", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    decode, prefill = json.loads((tmp_path / "model.json").read_text())["results"]
    assert decode["speedup"] == pytest.approx(5000 / decode["microseconds"])
    assert decode["llama_cpp_layer_microseconds"] == pytest.approx(1000)
    assert prefill["llama_cpp_layer_microseconds"] == pytest.approx(10_000)
    assert "prefill 64" in (tmp_path / "model.svg").read_text()

    # Rows times bytes a row, for one token: 8 of 16 experts, and 32 of 128 keys.
    attention = 256 * 176 + 576 * 272 + 2048 * 272 + 8 * 512 * 204 + 8 * 256 * 544 + 256 * 1408
    experts = 8 * 256 * (66 + 66 + 98) + 256 * (176 + 176 + 210)
    floats = 4 * (3 * 256 + 512 + 16 * 256 + 16)
    indexer = (4096 + 128) * 272 + 4 * (2 * 128 + 32 * 256) + 128 * 132
    assert (
        decode["least_bytes"]
        == 2 * (attention + experts + floats + 32 * 1152) + indexer + 1024 * 144
    )


@pytest.mark.parametrize(("tp", "shards"), [(3, 3), (5, 1), (6, 2), (7, 7)])
def test_it_times_a_rank_of_an_uneven_split(tp, shards):
    settings = BenchSettings(tp=tp, shards=shards, layers=2, batches=[2], contexts=[64], prompt=64)
    results = run_benchmark(replace(settings, toy=True)).results
    assert [it.case for it in results if it.microseconds > 0] == ["decode 2 at 64", "prefill 64"]


def test_the_nvfp4_mix_has_scaled_experts_and_all_else_in_bf16(tmp_path):
    model = open_model(write_set(SyntheticGguf("NVFP4", 2, 1).as_toy(), tmp_path))
    assert {it.type.name for it in model.tensors.values()} == {"NVFP4", "BF16", "F32"}
    assert model.tensors["blk.1.ffn_up_exps.scale"].shape == (16,)
    settings = BenchSettings("NVFP4", 2, 2, batches=[2], contexts=[64], prompt=64, toy=True)
    assert [it.case for it in run_benchmark(settings).results] == ["decode 2 at 64", "prefill 64"]


def test_experts_in_ram_are_timed_with_their_hit_rates(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text(f"#!{sys.executable}{_LLAMA_CPP}assert option['--n-cpu-moe'] == '1'")
    program.chmod(0o755)
    settings = BenchSettings(
        tp=1, layers=5, batches=[1], contexts=[64], prompt=64, llama_cpp=tmp_path
    )
    report = run_benchmark(replace(settings, toy=True, expert_ram=1 << 30))
    same, random, prompt = report.offloaded
    assert (same.hit_rate, same.fetched_bytes, same.llama_cpp_microseconds) == (1, 0, 8000)
    assert 0 < random.hit_rate < 1
    # All but the 9 of 16 experts that each layer has in its slots.
    assert prompt.fetched_bytes == 5 * 7 * 256 * (66 + 66 + 98)


def test_the_random_file_is_a_working_model(tmp_path):
    device = torch.device("cpu")
    gguf = open_model(write_set(SyntheticGguf(layers=2, dense_layers=1).as_toy(), tmp_path))
    gguf = fill_files(gguf, device)
    decoder = Loader(gguf, load_ops("torch"), device, torch.float32, 64).decoder()
    (logprobs,) = next_token_logprobs(decoder, [list(range(9))])
    assert len(set(logprobs)) == 8
    assert all(-20 < logprob < 0 for logprob in logprobs)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "no CUDA device"),
        (("--toy", "--out", "/dev/null/results"), "cannot be written"),
        (("--tp", 9), "not a split"),
        (("--tp", 6, "--cache-shards", 4), "does not divide"),
        (("--mix", "Q9"), "not a known mix"),
        (("--context", "2m"), "longer than"),
        (("--llama-cpp", "/"), "holds no llama-batched-bench"),
    ],
)
def test_refusals(flags, cause):
    assert_refused(run_cli("bench", "model", *flags, CUDA_VISIBLE_DEVICES=""), cause)
