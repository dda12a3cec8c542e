"""The second cache tier, by the check that `selftest` runs."""

import json

import pytest

from glm_server.diagnostics.selftest.run import resumes_from_ram
from glm_server.serving.client import Client
from tests.support.servers import assert_refused, free_port, run_cli, serving

POOL = 1024


def resume(folder, model, *probes, flags=()):
    # The tier is sized against the plan's pool, which takes 305 MiB: so it is three times POOL.
    sizes = ("--ram-cache", "1GiB", "--context", POOL, "--max-total-tokens", POOL)
    with serving(folder, model, *sizes, *flags, probes=probes) as server:
        return resumes_from_ram(Client(server.url), POOL)


def test_an_evicted_prefix_comes_back_with_its_index_keys(tiny_file, tmp_path):
    finding = resume(tmp_path, tiny_file, flags=("--kv-cache-dtype", "fp8", "--cache-shards", 2))
    assert finding.status == "ok", finding
    assert finding.detail.startswith("320 tokens")


@pytest.mark.slow
def test_the_check_notices_index_keys_that_stay_behind(tiny_file, tmp_path):
    finding = resume(tmp_path, tiny_file, "index_keys_stay_behind")
    assert finding.status == "fail"
    assert finding.detail.startswith("320 tokens")


@pytest.mark.parametrize(("shards", "copies"), [(1, 2), (2, 1)])
def test_the_size_is_shared_by_the_ranks_copies(tiny_file, shards, copies):
    flags = "--ram-cache", "2 GB", "--tp", 2, "--cache-shards", shards, "--json"
    tokens = json.loads(run_cli("plan", tiny_file, *flags).stdout)["ram_cache_tokens"]
    # Four layers of 576 bf16 values, and on each rank two index keys of 132 bytes.
    assert tokens == (2 << 30) // (copies * 4 * 1152 + 2 * 2 * 132)


@pytest.mark.parametrize(
    ("size", "cause"),
    [("lots", "not a size"), ("64", "unit"), ("1MiB", "must repeat"), ("900TiB", "are free")],
)
def test_a_size_that_cannot_work_is_refused(size, cause):
    assert_refused(
        run_cli("serve", "--ram-cache", size, "--port", free_port()), "--ram-cache", cause
    )
