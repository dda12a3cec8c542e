"""The demo on two cards, with cache shards, drafting, and experts and a cache in RAM."""

import pytest

from glm_server.demo.lines import DEMO_MODEL, GREETING, HELLO
from glm_server.serving.checks.selftest import resumes_from_ram
from glm_server.serving.client import Client
from synthetic.tiny import Tiny
from tests.gpu_path import traffic
from tests.gpu_path.traffic import WITHIN_TOP_K, is_close
from tests.support.oracle import oracle_of
from tests.support.servers import run_cli
from tests.support.simulated import Journal, cards, simulated_server

pytestmark = [pytest.mark.gpu_path, pytest.mark.xdist_group("two cards")]
POOL = 2048
FLAGS = (
    *("--cache-shards=2", "--mtp", "--expert-ram=1GiB", "--expert-slots=2", "--ram-cache=128MiB"),
    *("--context=1024", "--max-running-requests=8", "--chunked-prefill-size=256"),
    f"--max-total-tokens={POOL}",
)


@pytest.fixture(scope="module")
def oracle():
    return Tiny(oracle_of(DEMO_MODEL), {}, {})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two cards")
    with simulated_server(folder, *FLAGS, **cards(folder, 2)) as server:
        yield server


def test_a_batch_that_shrinks_through_the_graphs(server, oracle):
    assert is_close(traffic.shrinking_batch(server, oracle), WITHIN_TOP_K)


def test_a_cached_prefix(server, oracle):
    assert is_close(traffic.cached_prefix(server, oracle), WITHIN_TOP_K)


def test_prompts_among_streams(server, oracle):
    assert traffic.prompts_among_streams(server, oracle).mean() < WITHIN_TOP_K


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
