"""doctor, selftest and the tuner on healthy cards, and starts on broken ones."""

import json

import pytest

from glm_server.machine import pcie
from tests.gpu_path import traffic
from tests.support.bf16 import SAME_CHOICES, same_choices
from tests.support.servers import assert_refused, free_port, run_cli
from tests.support.simulated import Journal, cards, simulated_server

pytestmark = pytest.mark.gpu_path
SMALL = "--context=512", "--max-running-requests=4", "--chunked-prefill-size=128"
# As the playbook writes them into the service's script.
SERVICE = (
    *("--api-key-file=/etc/glm-server/api-key", "--extra-key-file=/etc/glm-server/keys"),
    *("--device", "cuda", "--host", "0.0.0.0", "--port", "30000"),
)


def selftest(folder, *arguments, **variables):
    report = folder / "report"
    result = run_cli("selftest", *arguments, "--report", report, timeout=7200, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return report.read_text()


def test_selftest_as_the_playbook_calls_it(hollow, tmp_path):
    inventory = (
        *("--expert-ram", "96GiB", "--ram-cache", "512GiB", "--mtp", "--cache-shards", "2"),
        *("--kv-cache-dtype", "fp8_e4m3", "--context", "128k", "--served-model-name", "ours"),
    )
    report = selftest(tmp_path, hollow, *SERVICE, *inventory, **cards(tmp_path, 2))
    for phrase in "--tp=2", "--cache-shards=2", "fp8_e4m3", "--mtp", "--expert-slots=2":
        assert phrase in report
    for phrase in (
        "replay equal",
        "7 of 7",
        "320 tokens came back",
        "--served-model-name: not tried",
    ):
        assert phrase in report


@pytest.mark.gpu_path_full
def test_selftest_with_compiled_kernels(tmp_path):
    variables = cards(tmp_path, kernels="compiled", SIMCARD_FORK="0")
    assert "320 tokens came back" in selftest(tmp_path, "--ram-cache", "--mtp", **variables)


def test_one_switch_does_without_broken_peer_traffic(tmp_path, monkeypatch):
    from glm_server.machine.gpus import visible_gpus

    def doctor(**more):
        checks = json.loads(run_cli("doctor", "--json", timeout=900, **more).stdout)["checks"]
        return {it["name"]: it for it in checks}

    for name, value in cards(tmp_path, 2, SIMCARD_BROKEN="peers").items():
        monkeypatch.setenv(name, value)
    pcie.remember(visible_gpus())  # from better days
    checks = doctor(NCCL_P2P_DISABLE="1")
    assert [checks[name]["status"] for name in ("all-reduce", "PCIe all-reduce")] == ["ok", "skip"]
    result = run_cli("serve", "--dry-run", NCCL_P2P_DISABLE="1")
    assert f"{pcie.VARIABLE}=0" in result.stdout
    assert "--disable-custom-all-reduce" in result.stdout
    assert Journal(tmp_path / "journal").entries("peer memory") == []

    failed = doctor()["all-reduce"]
    assert failed["status"] == "fail"
    assert "NCCL_P2P_DISABLE=1" in failed["remedy"]
    assert not pcie.is_proven(visible_gpus())


def test_a_server_uses_the_pcie_all_reduce_that_doctor_proved(tmp_path, monkeypatch):
    from glm_server.machine.gpus import visible_gpus

    variables = cards(tmp_path, 2, FLASHINFER_WORKSPACE_BASE=str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    pcie.remember(visible_gpus())
    model = traffic.small_model()
    arguments = model.write(tmp_path / "m.gguf"), *SMALL
    with simulated_server(tmp_path, *arguments, probes=["drawn_choices"], **variables) as it:
        with same_choices(it, model):
            SAME_CHOICES.check(traffic.shrinking_batch(it, model))
        assert "warning" not in it.log.partition("Try:")[0]
        assert {"1", "2", "4"} <= set(it.journal.details("pcie all-reduce"))


@pytest.mark.parametrize("flag", ["--expert-ram", "--ram-cache"])
def test_a_pinning_that_fails_names_its_cause(tmp_path, flag):
    variables = cards(tmp_path, SIMCARD_BROKEN="pinning")
    result = run_cli("serve", *SMALL, flag, "1GiB", "--port", free_port(), timeout=600, **variables)
    assert_refused(result, flag, "could not be pinned")
