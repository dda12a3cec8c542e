"""What inventories and operators' scripts rely on. Add to these lists; take nothing out."""

import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest
import yaml

from tests.playbook.checkout import OPTIONS, ROLES, ROOT

SERVER = ["server_environment", "server_cluster", "server_model", "server_service"]
# The roles that each tag selects, in order. A role may be renamed; its work keeps its tags.
TAGS = {
    "always": [
        "glm_server",
        "host_preflight",
        "guest_container",
    ],  # of the latter, only entering the guest
    "preflight": ["host_preflight"],
    "driver": ["host_driver", "host_reboot", "common_nvidia"],
    "uvm": ["host_pci", "host_uvm", "host_reboot"],
    "guest": ["guest_container", "common_nvidia"],
    "environment": SERVER,
    "model": SERVER,
    "service": SERVER,
}
# Without their prefix: the type, and the default.
VARIABLES = {
    "platform": ("str", None),
    "device": ("str", "cuda"),
    "model": ("str", ""),
    "models_dir": ("path", "/srv/glm-models"),
    "hf_token": ("str", ""),
    "arguments": ("list", []),
    "env": ("dict", {}),  # added to the three NCCL settings
    "install_env": ("dict", {}),
    "host": ("str", "0.0.0.0"),
    "port": ("int", 30000),
    "cluster_interface": ("str", ""),
    "api_key": ("str", ""),
    "alert_command": ("list", []),
    "check_gpus": ("bool", True),
    "allow_reboot": ("bool", False),
    "driver_version": ("str", "595.112.07"),
    "driver_repository": ("str", "https://developer.download.nvidia.com/compute/cuda/repos"),
    "driver_packages": ("list", []),
    "guest_driver_packages": ("list", []),
    "power_limit_watts": ("int", 0),
    "iommu": ("str", "keep"),
    "disable_acs": ("bool", False),
    "force_p2p": ("bool", False),
    "gpus": ("list", []),
    "guest_id": ("int", 500),
    "guest_name": ("str", "glm-server"),
    "guest_adopt": ("bool", False),
    "guest_image": ("str", ""),
    "guest_bridge": ("str", "{{ 'vmbr0' if glm_server_platform == 'proxmox' else 'lxcbr0' }}"),
    "guest_address": ("str", "dhcp"),
    "guest_gateway": ("str", ""),
    "guest_dns": ("str", ""),
    "guest_storage": ("str", "local-lvm"),
    "guest_disk_gib": ("int", 64),
    "guest_memory_gib": ("int", 0),
    "guest_memlock": ("str", "unlimited"),
}
CHOICES = {
    "platform": {"metal", "proxmox", "lxc"},
    "device": {"cpu", "cuda"},
    "iommu": {"off", "keep", "pt"},
}


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    """The roles of each tag's tasks, as Ansible lists them. Listing contacts no host."""
    command = ["playbook", "site.yml", "--list-tasks", "-i", "inventory/proxmox.example.yml"]
    listing = subprocess.run(
        [sys.executable, "-m", "ansible", *command],
        cwd=ROOT,
        env=os.environ | {"ANSIBLE_HOME": str(tmp_path_factory.mktemp("ansible"))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert listing.returncode == 0, listing.stderr
    roles = defaultdict(dict)
    # Ansible validates every role's arguments, whatever the tags.
    for role, tags in re.findall(r"(\w+) : (?!Validating arg).*TAGS: \[(.*)\]", listing.stdout):
        for tag in tags.split(", "):
            roles[tag][role] = None
    return {tag: list(names) for tag, names in roles.items()}


@pytest.mark.parametrize("tag", TAGS)
def test_a_tag_selects_the_same_work(selected, tag):
    assert selected[tag] == TAGS[tag]


def test_variables_keep_their_names_types_defaults_and_choices():
    defaults = yaml.safe_load((ROLES / "glm_server/defaults/main.yml").read_text())
    for name, released in VARIABLES.items():
        variable = f"glm_server_{name}"
        assert (OPTIONS[variable]["type"], defaults.get(variable)) == released, variable
    for name, choices in CHOICES.items():
        assert choices <= set(OPTIONS[f"glm_server_{name}"]["choices"])
    # A new variable without a default would break every existing inventory.
    assert OPTIONS.keys() - defaults.keys() == {"glm_server_platform"}
