import functools
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.provision.packages import DRIVERS, build_repositories
from tests.provision.rig import GUEST, HOST, OFFLINE, REPOSITORIES, Rig, guest_tarball, run


class _Files(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/enterprise/"):  # the host has no subscription
            return self.send_error(401)
        return super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def new_rig(tmp_path_factory):
    if socket.if_nameindex()[1:] and run("ip", "-o", "address").strip():
        pytest.exit("these tests need a network namespace of their own: run `just test-provision`")
    for command in (
        "link set lo up",
        "link add br0 up type bridge",
        f"address add {HOST}/24 dev br0",
    ):
        run("ip", *command.split())
    folder = tmp_path_factory.mktemp("repositories")
    build_repositories(folder, REPOSITORIES)
    # Hosts and guests are mostly small files, which a disk is slow to make and to delete.
    disks = tmp_path_factory.mktemp("disks")
    run("mount", "-t", "tmpfs", "-o", "size=100G", "disks", disks)  # preflight wants 20 GiB free
    tarball = guest_tarball(disks)
    server = ThreadingHTTPServer((HOST, 8000), functools.partial(_Files, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    common = {
        "glm_server_driver_repository": REPOSITORIES,
        "glm_server_proxmox_repository": f"{REPOSITORIES}/pve",
        "glm_server_proxmox_no_subscription": True,
        "glm_server_driver_version": DRIVERS[0],
        "glm_server_install_env": OFFLINE,
        "glm_server_guest_memlock": "65536",  # a sandbox may not let even root raise the limit
        "glm_server_guest_bridge": "br0",
        "glm_server_guest_address": f"{GUEST}/24",
    }
    yield lambda **variables: Rig(
        tmp_path_factory.mktemp("rig"), disks, tarball, common | variables
    ).powered()
    server.shutdown()
    run("umount", disks)
