"""One host's life, in order, from a fresh install to its removal."""

import shlex

import pytest

from glm_server.demo.lines import ARITHMETIC, DEMO_MODEL, PRODUCT
from glm_server.serving.client import Client, RequestFailed
from tests.provision.packages import DRIVERS, NEXT_KERNEL
from tests.provision.rig import GUEST, GUEST_BYTECODE, HOST, OFFLINE, run
from tests.support.hub import REPO, TOKEN, running_hub
from tests.support.servers import ROOT

pytestmark = pytest.mark.provision
ODD = 'it\'s 100% "$HOME" %h'
SECRET = "hush-5c1e"
MODELS = "/srv/my $models 100%"
URL = f"http://{GUEST}:30000"
# ENXIO comes from the kernel's side of a node, so the user got that far.
OPENS_NODES = "runuser -u glm-server -- cat /dev/nvidia* 2>&1; true"


@pytest.fixture(scope="module")
def rig(new_rig):
    with new_rig(
        ansible_user="root",
        glm_server_platform="proxmox",
        glm_server_guest_image="debian-12-standard",
        glm_server_gpus=[0],
        glm_server_power_limit_watts=450,
        glm_server_models_dir=MODELS,
        glm_server_env={"NOTE": ODD, "TOKEN": SECRET, "NCCL_IB_DISABLE": None},
        glm_server_alert_command=[
            "sh",
            "-c",
            'echo "$0 $GLM_SERVER_STATUS" >>/root/alerts',
            ODD,
            SECRET,
        ],
        # The GPU roles run against stand-ins, so the server itself has to use the CPU.
        glm_server_arguments=["--device", "cpu", "--drain-timeout", 0, "--served-model-name", ODD],
        glm_server_install_env=OFFLINE | {"ftp_proxy": f"http://ann:{SECRET}@127.0.0.1"},
        glm_server_check_gpus=False,
    ) as rig:
        # The models' folder is a link to a pool, which holds a dataset of its own.
        rig.host(f"mkdir -p /tank/pool/child /dataset && ln -s /tank/pool {shlex.quote(MODELS)}")
        rig.host("echo '/dataset /tank/pool/child none bind' >>/etc/fstab && mount -a")
        rig.host("touch /dataset/model")
        yield rig


def unit(rig, name):
    return rig.guest(f"systemctl show --value -p {name} glm-server")


def client(rig):
    return Client(URL, rig.guest("cat /etc/glm-server/api-key"))


def assert_serves(rig):
    rig.wait_for(rig.in_guest("systemctl status glm-server | grep 'Active: active (running)'"), 300)
    body = {"messages": [{"role": "user", "content": ARITHMETIC}]}
    reply = client(rig).request("/v1/chat/completions", body, timeout=60)
    assert PRODUCT in reply["choices"][0]["message"]["content"]


def assert_reaches_the_gpus(rig):
    assert rig.guest(OPENS_NODES).count("No such device or address") == 4
    assert rig.guest("stat -c %t /dev/nvidia-uvm") == rig.host("stat -c %t /dev/nvidia-uvm")


def test_nothing_changes_in_check_mode_or_on_a_refusal(rig):
    rig.host("echo 'memory: 512' > /etc/pve/lxc/101.conf")
    before = rig.settings()
    assert "+options nvidia_uvm uvm_disable_hmm=1" in rig.converge("--check", "--diff")
    rig.refuse("glm_server_modle: no such variable", glm_server_modle="x")
    rig.refuse("101 was not created by this playbook", glm_server_guest_id=101)
    output = rig.refuse(
        "has no bridge vmbr9", glm_server_guest_bridge="vmbr9", glm_server_model="/root/m.gguf"
    )
    assert "The guest sees only" in output
    output = rig.refuse(
        "set glm_server_proxmox_no_subscription", glm_server_proxmox_no_subscription=False
    )
    assert "401" in output
    rig.refuse("has no libcuda1=595.1.1", glm_server_driver_version="595.1.1")
    assert rig.settings() == before


def test_it_reboots_only_on_opt_in(rig):
    rig.host("touch /run/same-boot")
    rig.refuse("The host needs a reboot")
    rig.refuse("The host needs a reboot", "--tags=uvm", "-e", "glm_server_allow_reboot=false")
    rig.host("test -e /run/same-boot")


def test_a_run_killed_halfway_converges(rig):
    environments = rig.root / "var/lib/lxc/500/rootfs/opt/glm-server/environments"
    rig.play(kill_when=lambda: any(environments.glob("*/pyvenv.cfg")), glm_server_allow_reboot=True)
    # The build in the guest dies too, as in a power cut.
    rig.host("lxc-stop --kill -n 500")
    assert not any(environments.glob("*/built"))
    output = rig.converge("--diff", "-vvv")
    assert PRODUCT in output
    assert client(rig).key not in output
    assert SECRET not in output + rig.host("journalctl") + rig.guest("journalctl")
    assert_serves(rig)


def test_the_service(rig):
    with pytest.raises(RequestFailed, match="401"):
        Client(URL).request("/v1/models", timeout=30)
    assert client(rig).request("/v1/models", timeout=30)["data"][0]["id"] == ODD
    environment = rig.guest(f"cat /proc/{unit(rig, 'MainPID')}/environ")
    assert {f"NOTE={ODD}", "NCCL_P2P_LEVEL=SYS"} <= set(environment.split("\0"))
    assert "NCCL_IB_DISABLE" not in environment
    assert rig.guest("ls /srv/my*/child") == "model"
    commit = run("git", "-C", ROOT, "rev-parse", "--short", "HEAD").strip()
    assert commit in rig.host("pct exec 500 -- glm-server --version")
    assert (
        rig.guest("systemd-analyze verify glm-server.service glm-server-alert.service 2>&1") == ""
    )
    assert rig.host("systemd-analyze verify --man=no glm-server-gpus.service 2>&1") == ""
    assert rig.host("cat /run/nvidia-smi") == "--power-limit=450"
    assert rig.guest("ls /dev/nvidia[0-9]") == "/dev/nvidia0"
    assert_reaches_the_gpus(rig)


def test_the_released_names_are_kept(rig):
    """A later release finds what an earlier one left by these names."""
    on_host = """
        /etc/glm-server/driver-is-managed /etc/glm-server/initramfs-is-updated
        /etc/modprobe.d/glm-server.conf /etc/modprobe.d/glm-server-blacklist.conf
        /etc/systemd/system/glm-server-gpus.service
    """
    in_guest = """
        /etc/glm-server/api-key /etc/glm-server/alert /usr/local/bin/glm-server
        /etc/systemd/system/glm-server.service /etc/systemd/system/glm-server-alert.service
        /opt/glm-server/environments/*/built /opt/glm-server/releases/*/environment
    """
    for shell, paths in ((rig.host, on_host.split()), (rig.guest, in_guest.split())):
        assert len(shell(f"ls -d {' '.join(paths)}").split()) == len(paths)
    generation = rig.guest("ls /opt/glm-server/generations/*")
    assert rig.guest("cd /opt/glm-server && readlink current good").split() == [generation] * 2


def test_a_second_run_changes_nothing(rig):
    pid = unit(rig, "MainPID")
    assert "changed=0" in rig.converge().split("PLAY RECAP")[1].split("rig ")[1]
    assert unit(rig, "MainPID") == pid


@pytest.mark.parametrize(("recipe", "phrase"), [("status", "Serving the demo"), ("logs", "Try:")])
def test_the_operators_recipes(rig, recipe, phrase):
    assert phrase in rig.just(recipe).communicate()[0]


def test_it_returns_after_a_reboot_with_another_uvm_major(rig):
    major = rig.host("stat -c %t /dev/nvidia-uvm")
    rig.reboot()
    assert_serves(rig)
    assert rig.host("stat -c %t /dev/nvidia-uvm") != major
    assert_reaches_the_gpus(rig)


def test_an_older_driver_stays_until_the_inventory_names_another(rig):
    del rig.variables["glm_server_driver_version"]
    output = rig.converge("--tags", "driver", glm_server_allow_reboot=True)
    assert f"the driver {DRIVERS[0]} is older than" in " ".join(output.split())
    assert "changed=0" in output


def test_a_driver_upgrade_keeps_both_sides_equal(rig):
    rig.variables["glm_server_driver_version"] = DRIVERS[1]
    rig.host(f"touch /run/breaks-{NEXT_KERNEL} /run/same-boot")
    rig.refuse(f"not built for {NEXT_KERNEL}", "--tags", "driver")
    rig.host(f"rm /run/breaks-{NEXT_KERNEL}")
    rig.converge()
    assert DRIVERS[1] in rig.host("test -e /run/same-boot && cat /proc/driver/nvidia/version")
    assert (
        rig.guest("dpkg-query -W -f '${Version} ${Status}' libcuda1")
        == f"{DRIVERS[1]}-1 hold ok installed"
    )
    assert_serves(rig)
    assert_reaches_the_gpus(rig)


def test_a_gated_model_is_downloaded_and_swapped_in(rig):
    with running_hub(HOST) as hub:
        hub.gated = True
        hub.publish({"GLM-Q8_0.gguf": DEMO_MODEL})
        output = rig.converge(
            "--tags",
            "model",
            "-v",
            glm_server_model=f"{REPO}:Q8_0",
            glm_server_install_env=OFFLINE | {"HF_ENDPOINT": hub.url},
            glm_server_hf_token=TOKEN,
        )
    assert TOKEN not in output
    assert "GLM-Q8_0.gguf" in unit(rig, "StatusText")
    assert_serves(rig)
    removal = rig.host(f"pct exec 500 -- glm-server models remove {REPO}:Q8_0", check=False)
    assert "is being served" in removal.stderr


def test_a_host_that_fails_doctor_is_not_switched(rig):
    # A real guest shares the driver's files with its host; the stand-in's are the host's alone.
    version = shlex.quote(rig.host("cat /proc/driver/nvidia/version"))
    rig.guest("mount -t tmpfs none /proc/driver && mkdir /proc/driver/nvidia")
    try:
        rig.guest(f"echo {version} >/proc/driver/nvidia/version")
        output = rig.refuse(
            "the one before serves again",
            "--tags",
            "service",
            glm_server_check_gpus=True,
            glm_server_arguments=[*rig.variables["glm_server_arguments"], "--mtp"],
            glm_server_env={"PYTHONPYCACHEPREFIX": GUEST_BYTECODE},
        )
    finally:
        rig.guest("umount /proc/driver")
    assert "FAIL  cuInit" in output
    assert_serves(rig)


def test_a_bad_model_path_fails_once_with_its_cause(rig):
    rig.guest("rm -f /root/alerts")
    rig.host("cd /srv/my*/pulled && mv someone elsewhere")
    assert rig.host(rig.in_guest("systemctl restart glm-server"), check=False).returncode != 0
    # Waiting to restart, it would be "activating".
    assert (unit(rig, "ActiveState"), unit(rig, "NRestarts"), unit(rig, "ExecMainStatus")) == (
        "failed",
        "0",
        "2",
    )
    assert "GLM-Q8_0.gguf: no such file" in unit(rig, "StatusText")
    rig.wait_for(rig.in_guest("test -s /root/alerts"), 30)
    assert rig.guest("cat /root/alerts").startswith(f"{ODD} {MODELS}")


def test_uninstalling_keeps_the_models_and_other_containers(rig):
    rig.converge(playbook="playbooks/uninstall.yml")
    assert rig.host("ls /etc/pve/lxc") == "101.conf"
    assert rig.host("find /srv/my*/ -name GLM-Q8_0.gguf")
