"""GLM-5.2 at full size, with torch's real allocator and nothing large computed."""

import json
import re

import pytest

from tests.gpu_path.traffic import prompt
from tests.support.servers import run_cli
from tests.support.simulated import cards, simulated_server

pytestmark = pytest.mark.gpu_path
FEW_GRAPHS = "--max-running-requests=4"


def plan_of(*arguments, **variables):
    return json.loads(run_cli("plan", *arguments, "--json", **variables).stdout)


@pytest.mark.parametrize(
    ("model", "count", "flags"),
    [
        ("hollow", 3, [FEW_GRAPHS]),
        pytest.param("hollow", 4, ["--mtp", "--cache-shards=2"], marks=pytest.mark.gpu_path_full),
        pytest.param("hollow_nvfp4", 8, [FEW_GRAPHS], marks=pytest.mark.gpu_path_full),
    ],
)
def test_what_was_planned_is_served(request, tmp_path, model, count, flags):
    hollow = request.getfixturevalue(model)
    variables = cards(tmp_path, count, "hollow", SIMCARD_LATE="0")
    plan = plan_of(hollow, *flags, **variables)
    with simulated_server(tmp_path, hollow, *flags, "--stall-timeout=900", **variables) as server:
        status = server.request("/status")
        assert (status["context"], status["cache_tokens"]) == (plan["context"], plan["max_tokens"])
        for length in 8191, 3 * 8192 + 777:
            body = {"input_ids": prompt(length), "sampling_params": {"max_new_tokens": 2}}
            assert server.request("/generate", body)["meta_info"]["prompt_tokens"] == length
        assert server.compiled_late() == []
    held = [json.loads(path.read_text())["reserved"] for path in tmp_path.glob("loaded-*.json")]
    assert len(held) == count
    assert max(held) == pytest.approx(plan["weight_bytes_per_gpu"], rel=0.005)


@pytest.mark.parametrize("is_named", [False, True], ids=["detected", "by --gpus"])
@pytest.mark.parametrize("context", ["8k", "32k", "128k"])
def test_idle_cards_admit_the_least_ram_that_the_plan_names(
    hollow, tmp_path, monkeypatch, is_named, context
):
    from glm_server.checkpoint.local import open_model
    from glm_server.serving.memory_check import Machine
    from glm_server.serving.settings import Settings

    monkeypatch.setenv("SIMCARD_COUNT", "2")
    plan = plan_of(hollow, "--context", context, *["--gpus=2x96GiB"] * is_named)
    size = re.search(r"--expert-ram (\d+GiB)", " ".join(plan["remedies"]))[1]
    load = Settings(context=context, expert_ram=size).workload(on_cpu=False)
    assert Machine.detect("cuda").plan_or_refuse(open_model(hollow), load, force=False).fits


@pytest.mark.parametrize("is_named", [False, True], ids=["detected", "by --gpus"])
def test_idle_cards_get_the_pool_that_the_plan_names(hollow, tmp_path, is_named):
    variables, split = cards(tmp_path, 4), ("--tp=4", "--cache-shards=1")
    plan = plan_of(hollow, *split, *["--gpus=4x96GiB"] * is_named, **variables)
    result = run_cli("serve", hollow, *split, "--dry-run", **variables)
    assert int(re.search(r"--max-total-tokens=(\d+)", result.stdout)[1]) >= plan["max_tokens"]
