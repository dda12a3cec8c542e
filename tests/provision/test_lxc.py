"""A preview of bare metal, then plain LXC, on one host, as a user with sudo."""

import os
import subprocess

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.provision


def test_an_empty_inventory_says_what_to_do(tmp_path):
    environment = os.environ | {"ANSIBLE_INVENTORY": "/dev/null", "ANSIBLE_HOME": str(tmp_path)}
    done = subprocess.run(
        ["ansible-playbook", "site.yml"],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert "inventory/hosts.yml" in done.stdout
    assert "changed=0" in done.stdout


@pytest.fixture(scope="module")
def rig(new_rig):
    with new_rig(
        ansible_user="admin",
        glm_server_platform="lxc",
        glm_server_guest_image="/rig/guest.tar",
        glm_server_models_dir="/srv/a b",
    ) as rig:
        yield rig


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_check_mode_on_fresh_bare_metal(rig, device):
    before = rig.settings()
    output = rig.converge(
        "--check",
        "--diff",
        glm_server_platform="metal",
        glm_server_device=device,
        glm_server_model="a/b:Q8_0",
        glm_server_api_key="hush-hush",
        glm_server_disable_acs=True,
    )
    assert "+Type=notify" in output
    for gpu_setting in ("blacklist nouveau", "+ExecStart=/usr/local/sbin/glm-server-acs"):
        assert (gpu_setting in output) == (device == "cuda")
    assert "hush-hush" not in output
    assert rig.settings() == before


def test_plain_lxc_with_someone_elses_driver(rig):
    kernels = "$(uname -r) $(ls /boot | cut -c9-)"
    foreign = f"for k in {kernels}; do printf {{}} >/var/lib/dkms/nvidia-$k; done"
    rig.host(f"mkdir /var/lib/dkms; {foreign.format('550.1')}")
    rig.refuse("Someone else installed the open driver 550.1")
    rig.host(foreign.format("595.112.07"))
    rig.host("rm /sys/bus/pci/devices/*/driver; nvidia-modprobe; touch /run/gpu-is-busy")
    rig.refuse("nvidia_uvm is not loaded with HMM off")
    rig.host("rm /run/gpu-is-busy")

    rig.host("mkdir -p '/srv/a b/child' /dataset && touch /dataset/model")
    rig.host("mount --bind /dataset '/srv/a b/child'")
    rig.host("systemctl stop lxc")  # LXC's own service may be down
    tags = ("--tags", "driver,uvm,guest")
    rig.converge(*tags)
    assert rig.host("cat /sys/module/nvidia_uvm/parameters/uvm_disable_hmm") == "Y"
    assert rig.guest("dpkg-query -W -f '${Version}' libcuda1") == "595.112.07-1"
    assert rig.guest("head -1 /proc/self/uid_map").split() == ["0", "100000", "65536"]
    assert "Read-only" in rig.guest("cd '/srv/a b/child' && ls model && touch x 2>&1; true")
    assert "Read-only" in rig.guest("touch '/srv/a b/pulled/x' && touch '/srv/a b/x' 2>&1; true")

    rig.host("modprobe -r nvidia_uvm; nvidia-modprobe")
    assert rig.converge(*tags).count("changed: [rig]") == 1
    assert rig.guest("stat -c %t /dev/nvidia-uvm") == rig.host("stat -c %t /dev/nvidia-uvm")
    assert "No such device or address" in rig.guest(
        "runuser -u nobody -- cat /dev/nvidia1 2>&1; true"
    )

    rig.converge(playbook="playbooks/uninstall.yml")
    assert rig.host("ls /var/lib/lxc '/srv/a b/pulled'").split() == [
        "/srv/a",
        "b/pulled:",
        "x",
        "/var/lib/lxc:",
    ]
