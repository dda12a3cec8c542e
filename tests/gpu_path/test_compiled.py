"""One model on one card, with compiled kernels, against transformers.

Sizes and types are constants of the kernels, so a second model would compile them all again.
Extend this one instead.
"""

import pytest
import torch

from glm_server.checkpoint.local import open_model
from tests.gpu_path import traffic
from tests.gpu_path.traffic import BEYOND_TOP_K, UNCACHED, WITHIN_TOP_K
from tests.support.bf16 import SAME_CHOICES, same_choices
from tests.support.sampling_cases import (  # noqa: F401
    Served,
    test_a_seed_repeats_and_another_differs,
    test_filters_hold_at_every_position,
    test_penalties_alone,
    test_penalties_among_other_requests,
    test_the_longest_prompts_are_answered_to_the_end_of_the_context,
)
from tests.support.simulated import cards, simulated_server

pytestmark = [pytest.mark.gpu_path, pytest.mark.xdist_group("compiled")]
SIZES = (
    "--context=768",
    "--max-total-tokens=896",
    "--max-running-requests=8",
    "--chunked-prefill-size=256",
)
TWO_LAYERS_IN_RAM = "--expert-ram=2MiB", "--expert-slots=2"


@pytest.fixture(scope="module")
def model():
    return traffic.small_model()


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    (folder / "admin").write_text("admin-77d02e\n")
    arguments = model.write(folder / "m.gguf"), *SIZES, *TWO_LAYERS_IN_RAM, "--admin-key-file=admin"
    options = {"key": "admin-77d02e", "probes": ["drawn_choices"]}
    options |= cards(folder, kernels="compiled", SIMCARD_FORK="0")
    with simulated_server(folder, *arguments, **options) as server:
        yield server


@pytest.fixture
def served(server, model):
    stop_ids = open_model(server.folder / "m.gguf").vocabulary.stop_ids()
    prompts = [traffic.prompt(9, seed=7), traffic.prompt(61, seed=7)]
    with same_choices(server, model):  # one flipped expert moves a logit as far as a penalty does
        yield Served(server, model.oracle, stop_ids, traffic.LOGIT_NOISE, prompts)


def test_prompts(server, model):
    within, beyond = traffic.scored_prompts(server, model)
    WITHIN_TOP_K.check(within)
    BEYOND_TOP_K.check(beyond)
    with same_choices(server, model):
        SAME_CHOICES.check(torch.cat(traffic.scored_prompts(server, model, UNCACHED)))


def test_a_batch_that_shrinks_through_the_graphs(server, model):
    replays = len(server.journal.entries("graph replay"))
    BEYOND_TOP_K.check(traffic.shrinking_batch(server, model))
    assert len(server.journal.entries("graph replay")) >= replays + 11
    with same_choices(server, model):
        SAME_CHOICES.check(traffic.shrinking_batch(server, model, UNCACHED))


def test_a_cached_prefix(server, model):
    BEYOND_TOP_K.check(traffic.cached_prefix(server, model))
    with same_choices(server, model):
        SAME_CHOICES.check(traffic.cached_prefix(server, model, UNCACHED))


def test_prompts_among_streams(server, model):
    traffic.check_shortfalls(traffic.prompts_among_streams(server, model), BEYOND_TOP_K)
    with same_choices(server, model):
        shortfalls = traffic.prompts_among_streams(server, model, UNCACHED)
    traffic.check_shortfalls(shortfalls, SAME_CHOICES)


def test_the_overlap_scheduler_runs(server):
    assert server.request("/get_server_info")["disable_overlap_schedule"] is False


def test_only_the_worker_opens_a_context(server):
    (worker,) = (it.pid for it in server.processes() if "scheduler" in it.cmdline()[0])
    assert server.journal.entries("context") == [(worker, "0")]


def test_the_start_warns_of_nothing(server):
    assert "warning" not in server.log.partition("Try:")[0]


def test_nothing_compiles_after_ready(server):
    traffic.every_kind_of_request(server)
    assert server.compiled_late() == []
