"""Each fault on a stand-in /proc, /sys and /dev."""

import errno
import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from glm_server.diagnostics.doctor import checks, collectives, cuda, environment, ranks
from glm_server.diagnostics.finding import Finding
from glm_server.machine import pcie, service, toolchain
from glm_server.machine.gpus import Gpu
from tests.simulator.host import (
    BRIDGE,
    LIBRARIES,
    VERSION,
    Link,
    address_of,
    config_space,
    healthy_files,
    write_tree,
)
from tests.support.servers import run_cli

CARD = f"{BRIDGE}/{address_of(0)}"
XID = "4,90,{}000000,-;NVRM: Xid (PCI:0000:e1:00): {}, pid=1, name=python\n"
HEALTHY = healthy_files(2) | {
    "proc/uptime": "200000.00 1.00",
    "proc/self/limits": "Max locked memory         unlimited            unlimited            bytes",
    "dev/kmsg": XID.format(5, 79),  # days ago
    "dev/shm/file": "",
    **{f"{LIBRARIES}/libcuda.so.{version}": "" for version in ("580.95.06", "580.9")},
}


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def stand_in_libcuda(result):
        (tmp_path / "cuda.c").write_text(f"int cuInit(int flags) {{ return {result}; }}")
        subprocess.run(["gcc", "-shared", "-o", "libcuda.so.1", "cuda.c"], cwd=tmp_path, check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    def run(changes=None, cu_init=0, capability=(12, 0)):
        write_tree(tmp_path / "root", HEALTHY | (changes or {}))
        stand_in_libcuda(cu_init)
        monkeypatch.setattr(checks, "visible_gpus", lambda: [Gpu(0, "", "RTX", capability, 1, 1)])
        monkeypatch.setattr(environment, "check_toolchain", lambda: Finding("toolchain", "ok", ""))
        monkeypatch.setattr(cuda, "check_host_copies", lambda: Finding("PCIe speed", "ok", ""))
        return {f.name: f for f in checks.run_checks(tmp_path / "root") if f.remedy}

    return run


def test_a_healthy_host(examine):
    assert examine() == {}


@pytest.mark.parametrize(
    ("changes", "name", "status", "phrase"),
    [
        ({"proc/driver/nvidia/version": None}, "driver", "fail", "not loaded"),
        (
            {
                "proc/driver/nvidia/version": VERSION.replace("580.95.05", "580.9"),
                f"{LIBRARIES}/libcuda.so.1": Link("libcuda.so.580.9"),
            },
            "driver",
            "fail",
            "older than",
        ),
        (
            {"proc/driver/nvidia/version": VERSION.replace("Open Kernel", "x86_64 Kernel")},
            "open modules",
            "fail",
            "proprietary",
        ),
        (
            {f"{LIBRARIES}/libcuda.so.1": Link("libcuda.so.580.95.06")},
            "user space",
            "fail",
            "580.95.06",
        ),
        ({f"{LIBRARIES}/libcuda.so.1": None}, "user space", "fail", "not installed"),
        ({f"{CARD}/driver": Link("drivers/vfio-pci")}, "cards", "warn", "vfio-pci holds"),
        ({"dev/nvidia-uvm": None}, "device nodes", "fail", "missing"),
        ({"dev/nvidia1": ""}, "device nodes", "fail", "empty file"),
        ({"proc/devices": "  1 nvidia\n510 nvidia-uvm\n"}, "device nodes", "fail", "stale major 1"),
        ({"sys/module/nvidia_uvm/parameters/uvm_disable_hmm": "N"}, "hmm", "fail", "on;"),
        ({"sys/module/nvidia_uvm/parameters/uvm_disable_hmm": None}, "hmm", "fail", "not loaded"),
        ({f"{CARD}/iommu_group/type": "DMA-FQ"}, "iommu", "warn", "translates"),
        ({f"{BRIDGE}/config": config_space(0x1D)}, "acs", "warn", "0000:e0:01.0"),
        ({"dev/kmsg": XID.format(199_000, 79)}, "xid errors", "fail", "Xid 79"),
        ({"dev/kmsg": XID.format(199_000, 31)}, "xid errors", "warn", "Xid 31"),
        (
            {"proc/self/limits": "Max locked memory  8388608  8388608  bytes"},
            "memlock",
            "warn",
            "8.0 MiB",
        ),
    ],
)
def test_one_fault_gives_one_finding(examine, changes, name, status, phrase):
    findings = examine(changes)
    assert {key: finding.status for key, finding in findings.items()} == {name: status}
    assert phrase in findings[name].detail


@pytest.mark.parametrize(
    ("number", "phrase"), [(errno.EPERM, "device rule"), (errno.EACCES, "this user")]
)
def test_a_denied_node(examine, monkeypatch, number, phrase):
    real_open = os.open

    def deny(path, *arguments, **options):
        if str(path).endswith("nvidia-uvm"):
            raise OSError(number, os.strerror(number))
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", deny)
    assert phrase in examine()["device nodes"].detail


@pytest.mark.parametrize(("lanes", "status"), [(16, "ok"), (4, "warn")])
def test_a_narrow_link(tmp_path, lanes, status):
    (tmp_path / "current_link_width").write_text(f"{lanes}\n")
    (tmp_path / "max_link_width").write_text("16\n")
    assert checks.pci.check_link_widths([tmp_path]).status == status


@pytest.mark.parametrize(("rates", "status"), [("[52.1, 26.0]", "ok"), ("[52.1, 12.4]", "warn")])
def test_a_slow_link(monkeypatch, rates, status):
    monkeypatch.setattr(cuda, "run_with_timeout", lambda *_: (True, rates))
    assert (finding := cuda.check_host_copies()).status == status
    assert finding.detail.startswith("52, ")


def test_a_failing_cu_init(examine):
    assert "HMM" in examine(cu_init=3)["cuInit"].remedy


def test_an_old_card(examine):
    assert "SM75" in examine(capability=(7, 5))["capability"].detail


def test_little_shared_memory(examine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert "64.0 MiB" in examine()["/dev/shm"].detail


def test_a_wrong_pin_and_a_missing_patch(examine, monkeypatch):
    monkeypatch.setattr("glm_server.patching.apply.missing_patches", lambda: ["0001"])
    monkeypatch.setattr("glm_server.patching.pins.PINS", {"sglang": "9"})
    assert set(examine()) == {"pins", "patches"}


def test_the_all_reduce_passes_and_is_bounded():
    assert "right on 2 ranks" in cuda.check_all_reduce(2, "gloo").detail
    assert cuda.check_all_reduce(2, "gloo", seconds=0.01).detail == "no answer in 0.01 s"


@pytest.mark.parametrize(
    ("collective", "phrase"),
    [
        ("all_reduce", "wrong sum"),
        ("all_gather_single", "all-gather"),
        ("all_to_all_single", "all-to-all"),
    ],
)
def test_wrong_data_is_noticed(monkeypatch, tmp_path, collective, phrase):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, collective, lambda values, *_: values[-1].add_(1))
    with pytest.raises(RuntimeError, match=phrase):
        ranks._run_rank(0, collectives.check_collectives, "gloo", 1, str(tmp_path))
    torch.distributed.destroy_process_group()


def test_a_check_by_hand_gets_the_settings_of_the_service(tmp_path, monkeypatch):
    (script := tmp_path / "current").write_text(
        "#!/bin/sh\n# it's made by the playbook\n"
        "export NCCL_P2P_LEVEL=SYS\nexport NCCL_DEBUG=INFO\nexport HF_TOKEN=secret\n"
        "export NOTE='two lines\nexport NCCL_P2P_DISABLE=1'\n"
        "exec glm-server serve export NCCL_ALGO=Ring\n"
    )
    given = {service.SCRIPT_VARIABLE: str(script), "NCCL_DEBUG": "WARN"}
    monkeypatch.setattr(os, "environ", dict(given))
    service.adopt_gpu_variables()
    assert os.environ == given | {"NCCL_P2P_LEVEL": "SYS"}


def test_the_ranks_of_a_check_get_the_settings_of_a_server(monkeypatch):
    given = {}
    monkeypatch.setattr(cuda, "run_with_timeout", lambda *it: given.update(it[2]) or (True, ""))
    cuda.check_all_reduce(2)
    assert given["NCCL_CUMEM_ENABLE"] == given["NCCL_CUMEM_HOST_ENABLE"] == "0"


_FLASHINFER = """
import time
from torch import distributed
real = distributed.all_reduce
distributed.all_reduce = lambda values: time.sleep({nccl}) or real(values)

class PcieIpcAllReduceWorkspace:
    def __init__(self, group, max_numel, tune_batches): pass
    def tune(self, *_, **__): pass
    def rebind_stream(self): pass
    def all_reduce(self, values):
        time.sleep({pcie})
        real(total := values.clone())
        total[-1, -1] += {error}
        return total
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stand_in", "phrase"),
    [
        ({"nccl": 0.01, "pcie": 0, "error": 0}, "on for --tp 2"),
        ({"nccl": 0, "pcie": 0.01, "error": 0}, "stays off"),
        ({"nccl": 0.01, "pcie": 0, "error": 1}, "wrong sum"),
    ],
)
def test_the_pcie_all_reduce_is_on_only_if_right_and_faster(
    tmp_path, monkeypatch, stand_in, phrase
):
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer/__init__.py").touch()
    (tmp_path / "flashinfer/comm.py").write_text(_FLASHINFER.format(**stand_in))
    for name in ("PYTHONPATH", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    gpus = [Gpu(number, f"GPU-{number}", "RTX", (12, 0), 1, 1) for number in range(3)]
    pcie.remember(gpus[:2])
    assert phrase in cuda.check_pcie_all_reduce(gpus, "gloo").detail
    assert pcie.is_proven(gpus[:2]) == phrase.startswith("on")


def test_a_broken_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-ccbin /bin/false")
    assert environment.check_toolchain().status == "fail"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "gcc, g++" in environment.check_toolchain().detail


@pytest.mark.parametrize("folder", [LIBRARIES, "usr/lib64"])
def test_the_linker_gets_the_64_bit_driver(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for each in folder, "usr/lib/i386-linux-gnu", "usr/lib32", "usr/lib":
        (tmp_path / each).mkdir(parents=True, exist_ok=True)
        (tmp_path / each / "libcuda.so.1").touch()
    toolchain.link_toolkit(tmp_path)
    linked = (toolchain.cuda_home() / "lib64/libcuda.so").readlink()
    assert linked == tmp_path / folder / "libcuda.so.1"


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "check_toolchain", lambda: Finding("toolchain", "ok", ""))
    assert "no NVIDIA GPU" in {f.name: f.detail for f in checks.run_checks(tmp_path)}["cards"]


def test_the_command_compiles_with_the_pinned_toolchain(tmp_path):
    results = json.loads(run_cli("doctor", "--json", XDG_CACHE_HOME=str(tmp_path)).stdout)["checks"]
    statuses = {check["name"]: check["status"] for check in results}
    assert [statuses[name] for name in ("toolchain", "pins", "patches")] == ["ok"] * 3
