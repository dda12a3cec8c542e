import os
import shutil
import subprocess

import pytest

from glm_server.demo.lines import ARITHMETIC
from tests.provision.rig import GUEST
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


def test_plain_lxc_with_someone_elses_driver_and_a_user_with_sudo(new_rig):
    variables = {
        "glm_server_platform": "lxc",
        "glm_server_guest_image": "/rig/guest.tar",
        "glm_server_models_dir": "/srv/a b",
    }
    with new_rig(ansible_user="admin", **variables) as rig:
        kernels = "$(uname -r) $(ls /boot | cut -c9-)"
        foreign = f"for k in {kernels}; do printf {{}} >/var/lib/dkms/nvidia-$k; done"
        rig.host(f"mkdir /var/lib/dkms; {foreign.format('550.1')}")
        rig.refuse("Someone else installed the open driver 550.1")
        rig.host(foreign.format("595.104.02"))
        rig.host("rm /sys/bus/pci/devices/*/driver; nvidia-modprobe; touch /run/gpu-is-busy")
        rig.refuse("nvidia_uvm is not loaded with HMM off")
        rig.host("rm /run/gpu-is-busy")

        rig.host("systemctl stop lxc")  # LXC's own service may be down
        tags = ("--tags", "driver,uvm,guest")
        rig.converge(*tags)
        assert rig.host("cat /sys/module/nvidia_uvm/parameters/uvm_disable_hmm") == "Y"
        assert rig.guest("dpkg-query -W -f '${Version}' libcuda1") == "595.104.02-1"
        assert rig.guest("head -1 /proc/self/uid_map").split() == ["0", "100000", "65536"]
        assert "Read-only" in rig.guest(
            "touch '/srv/a b/pulled/x' && touch '/srv/a b/x' 2>&1; true"
        )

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


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_check_mode_on_fresh_bare_metal(new_rig, device):
    with new_rig(
        ansible_user="admin", glm_server_platform="metal", glm_server_device=device
    ) as rig:
        before = rig.settings()
        output = rig.converge(
            "--check", "--diff", glm_server_model="a/b:Q8_0", glm_server_api_key="hush-hush"
        )
        assert "+Type=notify" in output
        assert ("blacklist nouveau" in output) == (device == "cuda")
        assert "hush-hush" not in output
        assert rig.settings() == before


def test_two_guests_make_one_server_and_roll_back_together(new_rig, tiny_file):
    with new_rig(
        ansible_user="root",
        glm_server_platform="proxmox",
        glm_server_device="cpu",
        glm_server_guest_image="debian-12-standard",
        glm_server_cluster_interface="eth0",
        glm_server_arguments=["--context", 128, "--drain-timeout", 0],
    ) as rig:
        rig.names["second"] = {
            "glm_server_guest_id": 501,
            "glm_server_guest_address": f"{GUEST}1/24",
        }
        # Both are on one host, and would race for it.
        rig.host("pveam download local debian-12-standard_12.7-1_amd64.tar")
        assert "391" in rig.converge()
        shutil.copytree(tiny_file.parent, rig.root / "srv/glm-models/wrong")
        output = rig.refuse(ARITHMETIC, "--tags", "model", glm_server_model="/srv/glm-models/wrong")
        assert " ".join(output.split()).count("the one before serves again") >= 2
        for number, phrase in ((500, "at http"), (501, f"for {GUEST},")):
            status = rig.guest("systemctl status --full glm-server", number)
            assert f'Status: "Serving the demo, a tiny model that recites {phrase}' in status
