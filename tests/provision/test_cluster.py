"""The playbook makes one server of two guests."""

import shutil

import pytest

from glm_server.demo.lines import ARITHMETIC, PRODUCT
from tests.provision.rig import GUEST
from tests.support.certificates import self_signed

pytestmark = pytest.mark.provision


def test_two_guests_make_one_server_and_roll_back_together(new_rig, tiny_file, tmp_path):
    certificate, key = self_signed(tmp_path)
    with new_rig(
        ansible_user="root",
        glm_server_platform="proxmox",
        glm_server_device="cpu",
        glm_server_guest_image="debian-12-standard",
        glm_server_tls_cert=str(certificate),
        glm_server_tls_key=str(key),
        glm_server_cluster_interface="eth0",
        glm_server_arguments=["--context", 128, "--drain-timeout", 0],
    ) as rig:
        rig.names["second"] = {
            "glm_server_guest_id": 501,
            "glm_server_guest_address": f"{GUEST}1/24",
        }
        # Both are on one host, and would race for it.
        rig.host("pveam download local debian-12-standard_12.10-1_$(dpkg --print-architecture).tar")
        assert PRODUCT in rig.converge()
        shutil.copytree(tiny_file.parent, rig.root / "srv/glm-models/wrong")
        output = rig.refuse(ARITHMETIC, "--tags", "model", glm_server_model="/srv/glm-models/wrong")
        assert " ".join(output.split()).count("the one before serves again") >= 2
        for number, phrase in ((500, "at https"), (501, f"for {GUEST},")):
            status = rig.guest("systemctl status --full glm-server", number)
            assert f'Status: "Serving the demo model {phrase}' in status
