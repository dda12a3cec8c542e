from pathlib import Path

import pynvml
import pytest

from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import open_model
from glm_server.machine import gpus, pcie
from glm_server.planning.budget import Workload
from glm_server.planning.sizes import GIB
from glm_server.serving.address import Address
from glm_server.serving.launch import Launch
from glm_server.serving.memory_check import Machine
from glm_server.serving.settings import Settings
from glm_server.serving.start import Start
from tests.support.servers import assert_refused, run_cli


def cards(count, free=95):
    return tuple(
        gpus.Gpu(n, f"GPU-{n}abc", "RTX", (12, 0), 96 * GIB, free * GIB) for n in range(count)
    )


@pytest.fixture(scope="module")
def model(hollow):
    return open_model(hollow)


def test_the_flags_follow_the_plan_of_free_memory(model):
    plan = Machine(cards(4, free=90)).plan_or_refuse(model, Workload(), force=False)
    launch = Launch(plan, Address.resolve("localhost", 8000), sglang_flags=("--log-level", "debug"))
    assert (
        plan.max_tokens
        < Machine(cards(4)).plan_or_refuse(model, Workload(), force=False).max_tokens
    )
    expected = {
        "--tp-size=4",
        "--device=cuda",
        "--host=127.0.0.1",
        f"--max-total-tokens={plan.max_tokens}",
    }
    assert expected <= set(launch.command())
    assert launch.command()[-2:] == ["--log-level", "debug"]
    assert "CUDA_HOME" in launch.environment(Path("scratch"))


@pytest.mark.parametrize(
    ("machine", "status", "phrase"),
    [(cards(2), 2, "1 more of"), (cards(4, free=20), 75, "other programs hold")],
)
def test_what_cannot_fit_is_refused_unless_forced(model, machine, status, phrase):
    with pytest.raises(Refusal, match=phrase) as refusal:
        Machine(machine).plan_or_refuse(model, Workload(), force=False)
    assert refusal.value.exit_status == status
    assert not Machine(machine).plan_or_refuse(model, Workload(), force=True).fits


@pytest.mark.parametrize(("size", "cause"), [("5120GiB", "give less"), ("1GiB", "--ram-cache")])
def test_busy_cards_do_not_hide_a_wrong_size(hollow, monkeypatch, size, cause):
    monkeypatch.setattr(Machine, "detect", lambda _: Machine(cards(4, free=1)))
    with pytest.raises(Refusal) as refusal:
        Start(str(hollow), (), Settings(ram_cache=size)).check_engine_arguments()
    assert cause in f"{refusal.value.subject} {refusal.value.remedy}"
    assert refusal.value.exit_status == 2


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("asked", [{}, {"requests": 1}, {"requests": 1, "context": 10_000}])
def test_the_pool_has_two_pages_more_than_the_context(model, count, asked):
    """With less, sglang never admits the longest prompts, or cuts their replies short."""
    plan = Machine(cards(count)).plan_or_refuse(model, Workload(**asked), force=False)
    launch = Launch(plan, Address.resolve("localhost", 8000))
    assert launch.context + 128 <= launch.pool_tokens <= plan.max_tokens


def test_a_cpu_is_held_to_its_ram(hollow):
    arguments = (
        "serve",
        hollow,
        "--device",
        "cpu",
        "--dry-run",
        "--tp",
        8,
        "--chunked-prefill-size",
        1 << 30,
    )
    assert_refused(run_cli(*arguments), "does not fit", "--force")
    forced = run_cli(*arguments, "--force")
    assert f"--model-path={hollow}" in forced.stdout, forced.stderr
    assert "SGLANG_HOST_IP=127.0.0.1" in forced.stdout


def test_the_pcie_all_reduce_follows_the_doctors_verdict(model, monkeypatch, tmp_path):
    def is_on(machine):
        plan = Machine(machine).plan_or_refuse(model, Workload(), force=False)
        launch = Launch(plan, Address.resolve("localhost", 8000), gpus=machine)
        return pcie.VARIABLE in launch.environment(tmp_path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not is_on(cards(4))
    pcie.remember(cards(4))
    assert is_on(cards(4))
    assert not is_on(cards(8))
    assert not is_on(cards(5)[1:])


@pytest.mark.parametrize(
    ("hosts", "interface", "cause"),
    [
        ("127.0.0.1,127.0.0.2", None, "one is missing"),
        ("127.0.0.1", "lo", "two or more"),
        ("127.0.0.1, 127.0.0.1", "lo", "different"),
        ("127.0.0.1,gpu-b", "lo", "gpu-b"),
        ("127.0.0.2,127.0.0.3", "lo", "lacks 127.0.0.1"),
        ("127.0.0.1,127.0.0.2", "eht1", "no such interface"),
    ],
)
def test_hosts_that_make_no_cluster(hosts, interface, cause):
    named = ("--cluster-interface", interface) if interface else ()
    assert_refused(run_cli("serve", "--hosts", hosts, *named, "--dry-run"), cause)


@pytest.mark.parametrize(
    ("choice", "indexes"), [("2, 0", [2, 0]), ("GPU-1a", [1]), ("", []), ("-1", [])]
)
def test_cuda_visible_devices(monkeypatch, choice, indexes):
    monkeypatch.setattr(gpus, "_installed_gpus", lambda: list(cards(3)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", choice)
    assert [gpu.index for gpu in gpus.visible_gpus()] == indexes
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,3")
    with pytest.raises(Refusal, match="no GPU '3'"):
        gpus.visible_gpus()


def test_cards_that_the_guest_may_not_open_are_left_out(monkeypatch):
    def handle(index):
        if index != 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return "second"

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": handle,
        "DeviceGetMemoryInfo": lambda _, version: pynvml.c_nvmlMemory_v2_t(
            version, 9 * GIB, GIB, 7 * GIB, GIB
        ),
        "DeviceGetCudaComputeCapability": lambda _: (12, 0),
        "DeviceGetUUID": str,
        "DeviceGetName": str,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    usable = 8 * GIB - (64 << 20)  # less what the driver keeps, and what an idle card holds
    assert gpus.visible_gpus() == [gpus.Gpu(0, "second", "second", (12, 0), usable, 7 * GIB)]
