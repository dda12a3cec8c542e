"""The demo on two cards, with cache shards, drafting, and experts and a cache in RAM."""

import pytest

from glm_server.checkpoint.local import open_model
from glm_server.demo.lines import DEMO_MODEL, GREETING, HELLO
from glm_server.diagnostics.selftest.run import resumes_from_ram
from glm_server.serving.client import Client
from synthetic.tiny import Tiny
from tests.gpu_path import traffic
from tests.gpu_path.traffic import UNCACHED, WITHIN_TOP_K
from tests.support.bf16 import SAME_CHOICES, same_choices
from tests.support.oracle import oracle_of
from tests.support.sampling_cases import (  # noqa: F401
    OVERBOOKED,
    Served,
    test_a_seed_repeats_and_another_differs,
    test_filters_hold_at_every_position,
    test_penalties_after_a_retraction,
    test_penalties_alone,
    test_penalties_among_other_requests,
    test_the_longest_prompts_are_answered_to_the_end_of_the_context,
)
from tests.support.servers import run_cli
from tests.support.simulated import Journal, cards, simulated_server

pytestmark = [pytest.mark.gpu_path, pytest.mark.xdist_group("two cards")]
POOL = 768
FLAGS = (
    *("--cache-shards=2", "--mtp", "--expert-ram=1GiB", "--expert-slots=2", "--ram-cache=128MiB"),
    *("--context=640", "--max-running-requests=8", "--chunked-prefill-size=256"),
    f"--max-total-tokens={POOL}",
)


@pytest.fixture(scope="module")
def oracle():
    return Tiny(oracle_of(DEMO_MODEL), {}, {})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two cards")
    variables = cards(folder, 2, **OVERBOOKED)
    with simulated_server(folder, *FLAGS, probes=["drawn_choices"], **variables) as server:
        yield server


@pytest.fixture
def served(server, oracle):
    chat = {"messages": [{"role": "user", "content": GREETING}]}
    prompts = [server.request("/v1/tokenize", chat)["tokens"], traffic.prompt(61)]
    stop_ids = open_model(DEMO_MODEL).vocabulary.stop_ids()
    return Served(server, oracle.oracle, stop_ids, traffic.LOGIT_NOISE, prompts)


def test_a_batch_that_shrinks_through_the_graphs(server, oracle):
    WITHIN_TOP_K.check(traffic.shrinking_batch(server, oracle))
    with same_choices(server, oracle):
        SAME_CHOICES.check(traffic.shrinking_batch(server, oracle, UNCACHED))


def test_a_cached_prefix(server, oracle):
    WITHIN_TOP_K.check(traffic.cached_prefix(server, oracle))
    with same_choices(server, oracle):
        SAME_CHOICES.check(traffic.cached_prefix(server, oracle, UNCACHED))


def test_prompts_among_streams(server, oracle):
    traffic.check_shortfalls(traffic.prompts_among_streams(server, oracle), WITHIN_TOP_K)
    with same_choices(server, oracle):
        shortfalls = traffic.prompts_among_streams(server, oracle, UNCACHED)
    traffic.check_shortfalls(shortfalls, SAME_CHOICES)


def test_drafts_are_accepted_in_graphs(server):
    chat = {"messages": [{"role": "user", "content": GREETING}]}
    ids = server.request("/v1/tokenize", chat)["tokens"]
    replays = len(server.journal.entries("graph replay"))
    reply = server.request("/generate", {"input_ids": ids, "sampling_params": {"temperature": 0}})
    assert HELLO.content in reply["text"]
    assert reply["meta_info"]["spec_accept_length"] > 1.5
    # On each card: the drafts, their verification, and the draft's own cache.
    steps = reply["meta_info"]["spec_verify_ct"]
    assert len(server.journal.entries("graph replay")) >= replays + 2 * 3 * steps


def test_a_prefix_comes_back_from_ram(server):
    finding = resumes_from_ram(Client(server.url), POOL)
    assert finding.status == "ok", finding


def test_only_nccl_is_used(server):
    """sglang warns here if it tries its custom all-reduce, or its multimem all-gather."""
    assert "warning" not in server.log.partition("Try:")[0]
    assert server.journal.entries("peer memory") == []


def test_doctor_tests_with_the_servers_settings(server, tmp_path):
    result = run_cli("doctor", timeout=900, **cards(tmp_path, 2))
    assert result.returncode == 0, result.stdout
    assert "right on 2 ranks" in result.stdout
    assert "against NCCL's" in result.stdout
    (settings,) = set(server.journal.details("nccl"))
    assert set(Journal(tmp_path / "journal").details("nccl")) == {settings}
    assert "NCCL_CUMEM_HOST_ENABLE=0" in settings


def test_nothing_compiles_after_ready(server):
    traffic.every_kind_of_request(server)
    assert server.compiled_late() == []
