"""The decoder in bf16 against transformers in fp32, on the same keys and experts."""

from dataclasses import replace

import pytest
import torch

from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.loading import Loader
from synthetic.tiny import TOP_K, mixed_model, prompt
from tests.model import faults
from tests.model.forced_run import expected_of, forced_errors
from tests.support.agreement import is_within
from tests.support.bf16 import SAME_CHOICES_FP8_CACHE, Bounds, figures_of

BF16, FP8 = torch.bfloat16, torch.uint8
TIGHT = Bounds(largest=0.25, rms=0.04)  # a server's are wider, for both longer and shorter runs
BOUNDS = {BF16: TIGHT, FP8: SAME_CHOICES_FP8_CACHE}
# How far behind the decoder's own choices may be. Index keys are fp8 with either cache.
REGRETS = {BF16: {"keys": 0.2, "experts": 0.05}, FP8: {"keys": 0.4, "experts": 0.15}}
MARGIN = 4  # a fault must exceed a bound this many times over


def runner(tiny, file):
    expected = [expected_of(tiny, prompt(length)) for length in (5, TOP_K + 1, 70, 200)]
    loader = Loader(open_model(file), load_ops("torch"), torch.device("cpu"), torch.bfloat16, 256)
    decoder = loader.decoder()

    def run(cache, fault=lambda layer: layer):
        layers = [fault(layer) for layer in decoder.layers]
        return forced_errors(replace(decoder, layers=layers), expected, cache)

    return run


@pytest.fixture(scope="module")
def run(tiny, tiny_file):
    return runner(tiny, tiny_file)


def assert_fails_widely(errors):
    found = figures_of(errors)
    assert found["largest"] > MARGIN * TIGHT.largest
    assert found["rms"] > MARGIN * TIGHT.rms


@pytest.mark.parametrize("cache", [BF16, FP8], ids=["bf16 cache", "fp8 cache"])
def test_every_logprob_is_close_and_every_own_choice_nearly_the_best(run, cache):
    errors = run(cache)
    BOUNDS[cache].check(errors["logprobs"])
    for kind, bound in REGRETS[cache].items():
        assert is_within(errors[kind], bound), (kind, errors[kind].max())


@pytest.mark.parametrize(
    "fault",
    [
        faults.dense_attention,
        faults.half_split_rope,
        faults.wrong_rope_base,
        faults.softmax_scale_of_the_latent,
        faults.swapped_expert_weights,
    ],
)
def test_a_fault_fails_by_a_wide_margin(run, fault):
    assert_fails_widely(run(BF16, fault)["logprobs"])
    # The fp8 cache's own error is four times as large, which leaves less room.
    assert figures_of(run(FP8, fault)["logprobs"])["rms"] > 2 * SAME_CHOICES_FP8_CACHE.rms


def test_swapped_nvfp4_scales_fail_by_a_wide_margin(tmp_path):
    tiny = mixed_model(("NVFP4",))
    run = runner(tiny, tiny.write(tmp_path / "model.gguf"))
    TIGHT.check(run(BF16)["logprobs"])
    assert_fails_widely(run(BF16, faults.swapped_nvfp4_scales)["logprobs"])


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(faults.half_split_indexer_rope, "keys"), (faults.router_without_its_bias, "experts")],
)
def test_forcing_hides_no_fault_in_a_choice(run, fault, kind):
    assert run(BF16, fault)[kind].max() > MARGIN * REGRETS[BF16][kind]


@pytest.mark.parametrize("error", [torch.nan, torch.inf, 0.3])
def test_one_bad_position_in_a_thousand_is_rejected(error):
    errors = torch.zeros(1000)
    TIGHT.check(errors)
    errors[500] = error
    with pytest.raises(AssertionError):
        TIGHT.check(errors)
