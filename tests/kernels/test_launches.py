"""What a GPU would be asked to do, recorded on meta tensors. No GPU is needed."""

from dataclasses import asdict
from functools import partial

import pytest
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.diagnostics.kernel_report.architectures import ARCHITECTURES
from glm_server.diagnostics.kernel_report.catalogue import compile_all
from glm_server.kernels import triton as ops
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.triton.runtime.launch import Target, recording
from glm_server.kernels.triton.runtime.precompile import variants_of
from glm_server.planning.kernel_memory import INDEXER_SCRATCH_BYTES

new = partial(torch.empty, device="meta", dtype=torch.bfloat16)


def record_a_layer(tokens, length):
    def matrix(*shape, quant="Q4_K"):
        return ops.allocate(QUANT_TYPES[quant], *shape, "meta")

    x, each, floats = (
        new(tokens, 6144),
        new(tokens, dtype=torch.int64),
        partial(new, dtype=torch.float32),
    )
    cache, index = new(99, 576), new(99, 8448, dtype=torch.uint8)
    table, cos_sin = new(9, (1 << 20) + 4, dtype=torch.int32), floats(1 << 20, 64)
    with recording(Target("RTX PRO 6000", 120, 188)) as launches:
        ops.embed(each, matrix(1, 19360, 6144), x.dtype)
        ops.linear(x, [matrix(1, 2048, 6144), matrix(1, 576, 6144)])
        ops.store_index_keys(index, each, x[:, :128], floats(128), floats(128), cos_sin, each)
        queries = new(tokens, 32, 128), floats(tokens, 32)
        selection = ops.select_keys(*queries, cos_sin, each, index, table, each, length, 2048)
        slots = ops.locate(selection, table, each)
        ops.sparse_attention(
            new(8, tokens, 512).transpose(0, 1), new(tokens, 8, 64), cache, slots, 1.0
        )
        norms = floats(2048), floats(512)
        ops.split_latents(new(tokens, 2624), norms, 1e-5, cos_sin, each, cache, each)
        q_nope, q_rope = new(tokens, 8, 256).split(192, 2)
        q_latent = ops.per_head(q_nope, matrix(8, 512, 192, quant="Q8_0"))
        ops.attend(q_latent, q_rope, cos_sin, each, cache, slots, 1.0, matrix(8, 256, 512))
        _, _, logits = ops.add_norm(x, x, floats(6144), 1e-5, floats(256, 6144))
        shared, routed = (
            (matrix(n, 256, 6144), matrix(n, 256, 6144), matrix(n, 6144, 256)) for n in (1, 256)
        )
        ops.experts(x, *routed, *ops.route(logits, floats(256), RoutingRule(8)), 2.5, shared)
    return launches


def test_large_batches_stay_within_the_grid_limits():
    for launch in record_a_layer(100_000, 1 << 17):
        assert launch.grid[0] < 2**31
        assert all(size <= 65535 for size in launch.grid[1:]), launch.name


@pytest.mark.parametrize(("tokens", "length"), [(8192, 1 << 20), (256, 1 << 20), (8192, 20_000)])
def test_choosing_keys_stays_within_its_scratch(tokens, length):
    for launch in record_a_layer(tokens, length):
        if launch.name.startswith("top_k") and launch.args[1] is None:
            scores, kept = launch.args[0].untyped_storage().nbytes(), launch.args[3].nbytes
            assert scores + 3 * kept <= INDEXER_SCRATCH_BYTES  # values and origins of two rounds


def test_no_prompt_length_compiles_anything_that_powers_of_two_did_not():
    def count(cases):
        return len(variants_of([each for case in cases for each in record_a_layer(*case)], 120))

    warm = [(1 << power, 1 << 15) for power in range(15)]
    odd = (3, 3), (17, 999), (100, 70001), (257, 257), (777, 1 << 20), (5001, 16385), (8191, 8191)
    assert count(warm) == count([*warm, *odd])


_OTHER_CARDS = [pytest.param(arch, marks=pytest.mark.cards) for arch in ("sm_90", "sm_86")]


@pytest.mark.parametrize("arch", [pytest.param("sm_120", marks=pytest.mark.slow), *_OTHER_CARDS])
def test_every_kernel_fits_its_card(arch):
    reports = list(map(asdict, compile_all(ARCHITECTURES[arch])))
    for report in reports:
        assert report["shared_bytes"] <= ARCHITECTURES[arch].shared_bytes, report
        assert report["spill_bytes"] == 0, report
        if report["name"].startswith("sparse"):  # a compiler is free to move its look-ups
            assert report["early_loads"] == 0, report
        matmuls = (
            "dense",
            "experts",
            "gate_and",
            "down_and",
            "per_head",
            "merged",
            "sparse",
            "index_",
        )
        if report["name"].startswith(matmuls):
            assert report["tensor_core_ops"] and report["wide_loads"], report
    names = {word for report in reports for word in report["name"].split()}
    assert names >= set(QUANT_TYPES) - {"TQ1_0"}
