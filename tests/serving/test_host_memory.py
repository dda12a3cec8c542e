import resource

import pytest

from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import open_model
from glm_server.machine.memory import Ram, usable_ram
from glm_server.planning.budget import Workload
from glm_server.planning.plan import make_plan
from glm_server.planning.sizes import GIB
from glm_server.serving import host_memory
from glm_server.serving.settings import Settings


@pytest.fixture(scope="module")
def plan(hollow):
    return make_plan(open_model(hollow), [96 * GIB] * 2, Workload(expert_ram=96 * GIB))


@pytest.mark.parametrize(
    ("ram", "ram_cache", "memlock", "status", "phrase"),
    [
        (Ram(128 * GIB, 120 * GIB), 0, -1, None, None),
        (Ram(128 * GIB, 120 * GIB), 0, 8 << 20, None, None),  # CUDA pins past this limit
        (Ram(128 * GIB, 120 * GIB), 32 * GIB, -1, 2, "and --ram-cache"),
        (Ram(100 * GIB, 99 * GIB, is_limited=True), 0, -1, 2, "cgroup is limited to 100.0 GiB"),
        (Ram(128 * GIB, 20 * GIB), 0, -1, 75, "would fit"),
    ],
)
def test_what_is_pinned_must_have_room(plan, monkeypatch, ram, ram_cache, memlock, status, phrase):
    monkeypatch.setattr(host_memory, "usable_ram", lambda: ram)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, memlock))
    if status is None:
        assert host_memory.check_pinned_ram(plan, ram_cache) is None
        return
    with pytest.raises(Refusal, match=phrase) as refusal:
        host_memory.check_pinned_ram(plan, ram_cache)
    assert refusal.value.exit_status == status


def test_no_rank_checks_the_ram_cache_against_what_its_peers_left(sglang_plugin, monkeypatch):
    from sglang.srt.mem_cache.pool_host import base

    from glm_server.engine.hooks import memory

    assert base.host_memory_budget_bytes() < usable_ram().total
    monkeypatch.setattr(memory, "engine_settings", lambda: Settings(ram_cache="1GiB"))
    assert base.host_memory_budget_bytes() > usable_ram().total


def test_a_limit_above_this_cgroup_counts_and_the_page_cache_does_not(tmp_path):
    files = {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        "sys/fs/cgroup/a/memory.max": "9000\n",
        "sys/fs/cgroup/a/memory.stat": "anon 1000\nfile 7000\nshmem 500\nanon_thp 4\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_ram(tmp_path) == Ram(9000, 7500, is_limited=True)
