"""Two stages, with an fp8 cache that is backed by RAM."""

import pytest
import torch

from glm_server.diagnostics.selftest.run import resumes_from_ram
from glm_server.serving.client import Client
from tests.gpu_path import traffic
from tests.gpu_path.traffic import BEYOND_TOP_K, UNCACHED, WITHIN_TOP_K
from tests.support.bf16 import SAME_CHOICES_FP8_CACHE, same_choices
from tests.support.simulated import cards, simulated_server

pytestmark = [pytest.mark.gpu_path, pytest.mark.xdist_group("pipeline")]
POOL = 1024
FLAGS = (
    *("--pp=2", "--kv-cache-dtype=fp8", "--ram-cache=256MiB", "--max-running-requests=8"),
    # The pool holds less than the context, and less than a chunk.
    *("--context=2048", f"--max-total-tokens={POOL}"),
)


@pytest.fixture(scope="module")
def model():
    """Wherever the cut falls, the second stage gets its first selection from the first."""
    return traffic.small_model(indexer_types=["full", "shared", "shared", "shared"])


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    arguments = model.write(folder / "m.gguf"), *FLAGS
    with simulated_server(folder, *arguments, probes=["drawn_choices"], **cards(folder, 2)) as it:
        yield it


def test_prompts(server, model):
    within, beyond = traffic.scored_prompts(server, model)
    WITHIN_TOP_K.check(within)
    BEYOND_TOP_K.check(beyond)
    with same_choices(server, model):
        SAME_CHOICES_FP8_CACHE.check(torch.cat(traffic.scored_prompts(server, model, UNCACHED)))


def test_a_batch_that_shrinks_through_the_graphs(server, model):
    BEYOND_TOP_K.check(traffic.shrinking_batch(server, model))
    with same_choices(server, model):
        SAME_CHOICES_FP8_CACHE.check(traffic.shrinking_batch(server, model, UNCACHED))


def test_a_prefix_comes_back_from_ram(server):
    finding = resumes_from_ram(Client(server.url), POOL)
    assert finding.status == "ok", finding


def test_nothing_compiles_after_ready(server):
    traffic.every_kind_of_request(server)
    assert server.compiled_late() == []
