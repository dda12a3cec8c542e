import os
import subprocess

import pytest
import yaml

from playbooks.plugins.filter.glm_preflight import find_faults, guest_memory_mib
from playbooks.plugins.filter.glm_secrets import secret_faults
from playbooks.plugins.filter.glm_settings import typed_settings
from tests.playbook.checkout import OPTIONS, ROLES, ROOT

DEFAULTS = yaml.safe_load((ROLES / "glm_server/defaults/main.yml").read_text()) | {
    "glm_server_platform": "lxc",
    "glm_server_guest_bridge": "br0",  # the default is a template
}
SYSTEM = {
    "distribution": "Debian",
    "distribution_major_version": "13",
    "service_mgr": "systemd",
    "memtotal_mb": 64_000,
}
HOST = {
    "cards": {"0000:01:00.0": "nouveau"},
    "loaded_version": "",
    "built": {"running": ""},
    "is_open": False,
    "is_ours": False,
    "lacks_signing_key": False,
    "is_proxmox": False,
    "bridges": ["br0", "vmbr0"],
    "free_gib": 100,
    "real_paths": {},
}
PROXMOX = {"platform": "proxmox", "is_proxmox": True}
MODEL, LINKED = "/srv/glm-models/a.gguf", {"/srv/glm-models": "/tank/m"}
FOREIGN_DRIVER = {"loaded_version": "580.65.06", "is_open": True}


def faults(**changes):
    """Of a fresh host. A change names a fact, or a variable without its prefix."""
    system, host = (
        {name: changes.pop(name, value) for name, value in facts.items()}
        for facts in (SYSTEM, HOST)
    )
    variables = {f"glm_server_{name}": value for name, value in changes.items()}
    assert variables.keys() <= DEFAULTS.keys()
    variables = DEFAULTS | variables
    typed = typed_settings(variables, OPTIONS)
    return find_faults(typed, system | {"glm_host": host}) + secret_faults(variables)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"distribution_major_version": "12"},
        {"distribution": "Ubuntu", "distribution_major_version": "24"},
        PROXMOX | {"free_gib": 1},
        {"platform": "metal", "is_proxmox": True},
        {"memtotal_mb": 7500, "guest_memory_gib": 8, "free_gib": 20, "guest_disk_gib": 32},
        {"port": "1024", "guest_disk_gib": 64.0, "api_key": 12345, "driver_version": 595.71},
        {"port": 65535, "api_key": "~" * 512, "env": {"_a1": "any value"}},
        {"model": "unsloth/GLM-5.2-GGUF"},
        {"model": "https://huggingface.co/unsloth/GLM-5.2-GGUF/tree/main/UD-IQ2_XXS"},
        {"model": MODEL, "real_paths": LINKED | {MODEL: "/tank/m/a.gguf"}},
        {"model": "unsloth/GLM-5.2-GGUF@main:Q8_0"},
        {"models_dir": "/srv/my $models 100%", "model": "/srv/my $models 100%/a.gguf"},
        {"platform": "metal", "model": "/root/a.gguf"},
        {"guest_bridge": "lxcbr0", "guest_address": "192.0.2.10/24"},
        {"guest_adopt": True, "guest_bridge": "none", "guest_address": "", "guest_name": "a_b"},
        {"platform": "metal", "guest_bridge": "none", "guest_address": "", "guest_name": "a_b"},
        {"device": "cpu", "cards": {}, "lacks_signing_key": True, "driver_version": "1"},
        {"cards": {"0000:01:00.0": "vfio-pci", "0000:02:00.0": ""}},
        FOREIGN_DRIVER | {"lacks_signing_key": True},
        FOREIGN_DRIVER | {"built": {"running": "550.1"}},
        {"loaded_version": "550.1", "is_ours": True},
        {"driver_version": "580.105.08"},
    ],
    ids=str,
)
def test_what_can_work_passes(changes):
    assert faults(**changes) == []


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"distribution_major_version": "11"}, "runs Debian 11 with systemd"),
        ({"distribution": "Fedora"}, "runs Fedora 13"),
        ({"service_mgr": "openrc"}, "runs Debian 13 with openrc"),
        ({"platform": "proxmox"}, "The host is not Proxmox VE"),
        ({"is_proxmox": True}, "The host is Proxmox VE"),
        ({"memtotal_mb": 7499}, "needs 8 GiB of memory"),
        ({"guest_memory_gib": "7"}, "needs 8 GiB of memory"),
        ({"guest_memory_gib": 100, "arguments": ["--expert-ram", "96GiB"]}, "pin up to 96 GiB"),
        ({"free_gib": 19}, "the host has 19 GiB free"),
        ({"platform": "metal", "free_gib": 19}, "the host has 19 GiB free"),
        (PROXMOX | {"guest_disk_gib": 31}, "glm_server_guest_disk_gib at 32"),
        *(
            ({"models_dir": folder}, "glm_server_models_dir must be an absolute path")
            for folder in ("models", "/", "/srv/models/", "/srv/a,b", "/srv/a\nb")
        ),
        ({"model": MODEL, "real_paths": LINKED | {MODEL: "/tank/more/a"}}, "leads to /tank/more/a"),
        ({"model": "a.gguf"}, "neither owner/repo:QUANT"),
        ({"model": "models/glm/a.gguf"}, "neither owner/repo:QUANT"),
        ({"model": "/srv/glm-models-old/a.gguf"}, "The guest sees only /srv/glm-models."),
        *(({"api_key": key}, "one word of ASCII") for key in ("a b", "clé", "k" * 513)),
        ({"keys": {"ann lee": "k"}}, "name 1 must be"),
        ({"keys": {"ann": None}}, "glm_server_keys.ann must be one word"),
        ({"keys": {"ann": "k"}, "admin_key": "k"}, "is the same as glm_server_admin_key"),
        ({"keys": {"ann": "#hush"}}, "must not start with #"),
        ({"metrics_key": "metrics"}, "looks like a name"),
        ({"tls_cert": "a.crt"}, "Set both"),
        ({"tls_cert": "a.crt", "tls_key": "a.key"}, "do not load: No such file"),
        ({"port": 1023}, "from 1024 to 65535"),
        ({"port": "65536"}, "from 1024 to 65535"),
        ({"env": {"GOOD": 1, "A-B": 1}}, "glm_server_env: A-B is not"),
        ({"env": {1: 1}}, "glm_server_env: 1 is not"),
        ({"guest_bridge": "vmbr9"}, "no bridge vmbr9. Set glm_server_guest_bridge to one of ['br0"),
        ({"guest_address": "192.0.2.10"}, "with its prefix length"),
        ({"guest_name": "a_b"}, "must be a host name"),
        ({"guest_name": "-a"}, "must be a host name"),
        ({"cards": {}}, "no NVIDIA card"),
        ({"cards": {"0000:01:00.0": "vfio-pci"}}, "vfio-pci holds every card"),
        ({"lacks_signing_key": True}, "Secure Boot is on"),
        (FOREIGN_DRIVER | {"is_ours": True, "lacks_signing_key": True}, "Secure Boot is on"),
        (FOREIGN_DRIVER | {"is_open": False}, "installed the proprietary driver 580.65.06"),
        (FOREIGN_DRIVER | {"loaded_version": "580.65.05"}, "installed the open driver 580.65.05"),
        ({"built": {"running": "550.1"}, "is_open": True}, "installed the open driver 550.1"),
        *(
            ({"driver_version": version}, "a whole version, 580.65.06 or later")
            for version in (595, "latest", "580.9.99")
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_one_mistake_gives_one_fault(changes, phrase):
    (fault,) = faults(**changes)
    assert phrase in fault


def test_all_faults_are_reported_at_once_and_the_key_is_not_shown():
    found = faults(api_key="hush hush", port=80, env={"1": "", "2": ""}, cards={})
    assert len(found) == 5
    assert "hush" not in "".join(found)


@pytest.mark.parametrize("name", ["cluster", "lxc", "metal", "proxmox"])
def test_each_example_inventory_passes(name):
    group = yaml.safe_load((ROOT / f"inventory/{name}.example.yml").read_text())["glm_servers"]
    variables = group.get("vars", {}) | next(iter(group["hosts"].values()))
    changes = {
        name.removeprefix("glm_server_"): value
        for name, value in variables.items()
        if not name.startswith("ansible_")
    }
    assert faults(**changes, is_proxmox=name == "proxmox") == []


def test_the_secure_boot_remedy_enrols_a_key_that_exists(tmp_path):
    (fault,) = faults(lacks_signing_key=True)
    command = fault.split("`")[1].replace("/var/lib/dkms", str(tmp_path))
    tools = 'apt() { :; }; mokutil() { openssl x509 -inform DER -in "$2" -noout -fingerprint; }'
    first, second = (
        subprocess.check_output(["sh", "-c", f"{tools}; {command}"], env=os.environ) for _ in "12"
    )
    assert b"Fingerprint" in first
    assert first == second


@pytest.mark.parametrize(
    ("chosen", "arguments", "gib"),
    [
        (0, [], 450),
        (64, ["--expert-ram=1GiB"], 64),
        (0, ["--expert-ram", "200 GB", "--ram-cache=0.25TiB"], 496),
        (0, ["--expert-ram", "430GiB"], 470),
    ],
)
def test_the_guest_is_sized_for_what_it_pins(chosen, arguments, gib):
    assert guest_memory_mib(chosen, arguments, 500 << 10) == gib << 10
