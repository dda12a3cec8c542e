"""Bare metal, in order: the first release, an upgrade, and what can go wrong on systemd 257."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from glm_server.demo.lines import DEMO_MODEL, PRODUCT
from glm_server.serving.client import Client
from tests.provision import bytecode
from tests.provision.rig import HOST, OFFLINE
from tests.support.hub import REPO, running_hub
from tests.support.servers import ROOT, wait_until

pytestmark = pytest.mark.provision
RELEASED = "b035bf8"
PASSES_GPU_CHECKS = """import sys
if sys.argv[1] in ("doctor", "selftest"):
    sys.exit(print(*sys.argv[1:]))
"""
DROP_IN = "/etc/systemd/system/glm-server.service.d/test.conf"


@pytest.fixture(scope="module")
def rig(new_rig):
    with new_rig(
        ansible_user="admin",
        glm_server_platform="metal",
        glm_server_device="cpu",
        glm_server_model=f"{REPO}:Q8_0",
        glm_server_alert_command=["sh", "-c", 'echo "$GLM_SERVER_STATUS" >>/root/alerts'],
        glm_server_arguments=["--device", "cpu", "--context", 1024, "--drain-timeout", 0],
    ) as rig:
        rig.host("mount --make-rshared /")  # as systemd does, outside a container
        yield rig


def unit(rig, name):
    return rig.host(f"systemctl show --value -p {name} glm-server")


def answers(key):
    return Client(f"http://{HOST}:30000", key).answers("/v1/models", timeout=30)


def key_of(rig):
    return rig.host("cat /etc/glm-server/api-key")


@contextlib.contextmanager
def unit_with(rig, *lines):
    settings = "\\n".join(("[Service]", *lines))
    rig.host(f"printf '{settings}' >{DROP_IN} && systemctl daemon-reload")
    yield
    rig.host(f"rm {DROP_IN} && systemctl daemon-reload")


def test_an_upgrade_keeps_the_key_and_the_models(rig, tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "-xC", tmp_path], input=archive.stdout, check=True)
    bytecode.lend_to(tmp_path)
    newer = {name: rig.variables.pop(name) for name in list(rig.variables) if "proxmox" in name}
    with running_hub(HOST) as hub:
        hub.publish({"GLM-Q8_0.gguf": DEMO_MODEL})
        rig.converge(checkout=tmp_path, glm_server_install_env=OFFLINE | {"HF_ENDPOINT": hub.url})
    rig.variables |= newer
    assert "there is none to return to" in " ".join(rig.just("rollback").communicate()[0].split())
    key, files = key_of(rig), rig.host(listing := "find /srv -type f -printf '%p %i %T@\\n'")
    output = rig.converge()
    assert PRODUCT in output
    assert "cross the network in the clear" in " ".join(output.split())
    assert (key_of(rig), rig.host(listing)) == (key, files)
    assert answers(key)
    assert rig.host("glm-server models").split()[::4][:2] == [f"{REPO}:Q8_0", "served"]
    assert rig.host("systemd-analyze verify --man=no glm-server.service 2>&1") == ""


def test_named_keys_need_no_restart(rig):
    pid, keys = unit(rig, "MainPID"), {"ann": "hush-ann"}
    changes = {"glm_server_keys": keys, "glm_server_admin_key": "hush-admin"}
    assert "hush" not in rig.converge("--tags", "service", "--diff", **changes)
    assert all(map(answers, ("hush-ann", "hush-admin", key_of(rig))))
    assert unit(rig, "MainPID") == pid
    rig.host("glm-server keys revoke ann --api-key-file /etc/glm-server/keys")
    wait_until(lambda: not answers("hush-ann"), 5, "the key to be revoked")


def test_a_key_that_leaves_the_inventory_is_revoked(rig):
    rig.converge("--tags", "service", glm_server_api_key="given-7be1")
    wait_until(lambda: answers("given-7be1"), 10, "the given key")
    rig.converge("--tags", "service")
    wait_until(lambda: not answers("given-7be1"), 10, "its revocation")
    assert answers(key_of(rig))


def test_a_typo_leaves_the_server_running(rig):
    pid, arguments = unit(rig, "MainPID"), [*rig.variables["glm_server_arguments"], "--bogus"]
    rig.refuse("unrecognized arguments: --bogus", "--tags", "model", glm_server_arguments=arguments)
    assert unit(rig, "MainPID") == pid


def test_a_crash_restarts_quietly_and_the_log_can_be_followed(rig):
    with rig.just("logs", "0", "-f") as logs, unit_with(rig, "RestartSec=1"):
        rig.wait_for("grep -qs ^journalctl /proc/[0-9]*/comm", 60)
        rig.host("kill -KILL $(grep -l ^sglang::sched /proc/[0-9]*/comm | cut -d/ -f3)")
        assert any("Serving GLM-Q8_0.gguf" in line for line in logs.stdout)
        os.killpg(logs.pid, signal.SIGKILL)
    assert unit(rig, "NRestarts") == "1"
    rig.host("test ! -e /root/alerts")


def test_a_broken_upgrade_rolls_back_at_its_first_failure(rig, tmp_path):
    checkout = shutil.copytree(
        ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "tests", "dist")
    )
    fault = "import os, sys\nsys.exit(0 if 'GLM_SERVER_DRY_RUN' in os.environ else 'broken!')"
    (checkout / "overlay/glm_server/engine/launch.py").write_text(fault)
    main = checkout / "overlay/glm_server/__main__.py"
    main.write_text(PASSES_GPU_CHECKS + main.read_text())
    rig.refuse(
        "the one before serves again",
        *("--tags", "service"),
        checkout=checkout,
        glm_server_device="cuda",
        glm_server_arguments=[*rig.variables["glm_server_arguments"], "--mtp"],
    )
    doctor, selftest = rig.host("cat /opt/glm-server/releases/*/passed-*").splitlines()
    assert doctor == "doctor"
    assert re.fullmatch(r"selftest .*--device cuda .*--mtp", selftest)
    assert rig.host("journalctl -u glm-server | grep -c 'broken!'") == "1"
    assert answers(key_of(rig))
    rig.host("test ! -e /root/alerts")


def test_rollback_returns_to_the_first_release(rig):
    assert "The generation before serves again" in rig.just("rollback").communicate()[0]
    assert rig.host("glm-server --version") == "glm-server 0.1.0"
    assert answers(key_of(rig))


def test_starts_that_keep_hanging_end_in_one_alert(rig):
    assert unit(rig, "StartLimitIntervalUSec") == "infinity"
    hanging = "ExecStart=", "ExecStart=/bin/sleep 99", "TimeoutStartSec=0.3", "RestartSec=0.1"
    with unit_with(rig, *hanging):
        rig.host("systemctl stop glm-server && systemctl start --no-block glm-server")
        wait_until(lambda: unit(rig, "ActiveState") == "failed", 60, "systemd to give up", 1)
        rig.wait_for("test -s /root/alerts", 30)
        time.sleep(1)
        assert (unit(rig, "NRestarts"), rig.host("wc -l </root/alerts")) == ("6", "1")


def test_an_operators_restarts_do_not_count(rig):
    with unit_with(rig, "Type=exec", "ExecStart=", "ExecStart=/bin/sleep 99"):
        rig.host("systemctl reset-failed glm-server")
        rig.host("set -e; for _ in $(seq 9); do systemctl restart glm-server; done")
        assert unit(rig, "ActiveState") == "active"


def test_uninstalling_keeps_the_models(rig):
    rig.converge(playbook="playbooks/uninstall.yml")
    assert (
        rig.host("ls -d /opt/glm-server /usr/*/bin/glm-server /usr/bin/glm-server", False).stdout
        == ""
    )
    assert rig.host("find /srv -name GLM-Q8_0.gguf")
