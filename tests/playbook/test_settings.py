"""The inventory's variables as the roles get them, through a real Ansible. No host is contacted."""

import json
import os
import re
import subprocess
import sys

import yaml

from tests.playbook.checkout import OPTIONS, ROLES, ROOT

INVENTORY = """
[glm_servers]
gpu ansible_host=unused.invalid

[glm_servers:vars]
glm_server_platform=metal
glm_server_allow_reboot=false
glm_server_force_p2p=no
glm_server_models_dir=/srv/$HOME
"""


def test_each_variable_has_its_type_however_it_was_given(tmp_path):
    (tmp_path / "hosts.ini").write_text(INVENTORY)
    shown = {"ansible.builtin.debug": {"var": "__glm_server"}}
    play = {
        "hosts": "glm_servers",
        "gather_facts": False,
        "roles": ["glm_server"],
        "tasks": [shown],
    }
    (tmp_path / "play.yml").write_text(yaml.safe_dump([play]))
    given = "glm_server_disable_acs=false glm_server_check_gpus=0 glm_server_power_limit_watts=0"
    command = ["playbook", tmp_path / "play.yml", "-i", tmp_path / "hosts.ini", "-e", given]
    command += ["-e", "{glm_server_iommu: off, glm_server_gpus: '0,1'}"]
    output = subprocess.run(
        [sys.executable, "-m", "ansible", *command],
        cwd=ROOT,
        env=os.environ | {"ANSIBLE_HOME": str(tmp_path), "ANSIBLE_CALLBACK_RESULT_FORMAT": "json"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    settings = json.JSONDecoder().raw_decode(output.partition('"__glm_server": ')[2])[0]
    for name in "allow_reboot", "force_p2p", "disable_acs", "check_gpus":
        assert settings[name] is False
    others = [settings[name] for name in ("power_limit_watts", "iommu", "gpus", "models_dir")]
    assert others == [0, "off", [0, 1], "/srv/$HOME"]


def test_no_role_reads_a_variable_as_it_was_typed():
    names = "|".join(OPTIONS.keys() - {"glm_server_platform"})
    for file in (*ROLES.glob("*/tasks/*"), *ROLES.glob("*/vars/*"), *ROLES.glob("*/templates/*")):
        code = re.findall(r"(?s:\{[{%].*?[}%]\})|(?:when|that): .*", file.read_text())
        without_texts = re.sub(r"'[^']*'", "", " ".join(code))
        assert not re.findall(rf"\b({names})\b", without_texts), file


def test_no_task_puts_the_inventorys_variables_on_a_command_line():
    for file in ROLES.glob("*/tasks/*"):
        assert not re.findall(r"environment: .*\{\{", file.read_text()), file
