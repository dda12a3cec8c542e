"""NVFP4 and FP8 checkpoints with compiled kernels and drafting, against transformers."""

import pytest
import torch

from synthetic.safetensors_writer import quantized_model
from synthetic.tiny import WIDE_TOP_K
from tests.gpu_path import traffic
from tests.support.bf16 import SAME_CHOICES, same_choices
from tests.support.simulated import cards, simulated_server

pytestmark = [pytest.mark.gpu_path, pytest.mark.gpu_path_full]
FLAGS = "--mtp", "--context=768", "--max-running-requests=8", "--chunked-prefill-size=256"


@pytest.mark.parametrize(
    ("formats", "experts"),
    [(["bf16"], ["nvfp4-modelopt", "nvfp4-compressed"]), (["fp8"], ["fp8", "fp8", "mxfp8"])],
    ids=["NVFP4", "FP8"],
)
def test_it_agrees_and_drafts_in_graphs(tmp_path, formats, experts):
    model = quantized_model(formats, experts, index_topk=WIDE_TOP_K)
    options = {"probes": ["drawn_choices"]} | cards(tmp_path, kernels="compiled")
    with simulated_server(tmp_path, model.write(tmp_path / "m"), *FLAGS, **options) as server:
        traffic.BEYOND_TOP_K.check(traffic.shrinking_batch(server, model))
        with same_choices(server, model):
            SAME_CHOICES.check(torch.cat(traffic.scored_prompts(server, model, traffic.UNCACHED)))
            SAME_CHOICES.check(traffic.shrinking_batch(server, model, traffic.UNCACHED))
        replays = len(server.journal.entries("graph replay"))
        steps = server.generate(traffic.prompt(9), 8)["meta_info"]["spec_verify_ct"]
        # The drafts, their verification, and the draft's own cache.
        assert len(server.journal.entries("graph replay")) - replays >= 3 * steps > 0
        assert server.compiled_late() == []
