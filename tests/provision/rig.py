"""A host for the playbook: real systemd and LXC in namespaces, with a stand-in driver.

It lives in the network namespace of the tests, which must be one of their own.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

from tests.provision.bytecode import BYTECODE
from tests.provision.images import IMAGES
from tests.provision.packages import NEXT_KERNEL
from tests.support.servers import ROOT, wait_until

HOST, GUEST = "192.0.2.1", "192.0.2.10"
REPOSITORIES = f"http://{HOST}:8000"
_HERE = Path(__file__).parent
# These would act on the kernel, which the rig shares with the machine, or reach for a network.
_MASKED = """
    systemd-sysctl.service systemd-binfmt.service proc-sys-fs-binfmt_misc.automount
    systemd-pstore.service systemd-journald-audit.socket systemd-modules-load.service
    systemd-random-seed.service sys-kernel-debug.mount sys-kernel-tracing.mount
    sys-kernel-config.mount sys-fs-fuse-connections.mount dev-hugepages.mount modprobe@.service
    console-getty.service lxc-net.service apt-daily.timer apt-daily-upgrade.timer fstrim.timer
    e2scrub_reap.service
"""
_DRIVER_TOOLS = """
    local/sbin/power-on local/sbin/modprobe local/sbin/modinfo local/sbin/dkms
    local/sbin/update-initramfs bin/nvidia-modprobe bin/nvidia-smi
"""
_PVE_GUESTS = """[Unit]\nAfter=lxc.service\n[Service]\nType=oneshot\nRemainAfterExit=yes
ExecStart=/usr/sbin/pct startall\n[Install]\nWantedBy=multi-user.target\n"""
_GUEST_MOUNTS = """lxc.mount.entry = /rig/cache rig-cache none bind,create=dir 0 0
lxc.mount.entry = /rig/bytecode rig-bytecode none bind,create=dir 0 0
lxc.mount.entry = /rig/wheels rig-wheels none bind,ro,create=dir 0 0\n"""
# Without bytecode, each start would compile torch and sglang again.
GUEST_BYTECODE = "/rig-bytecode"
_SHARED_BYTECODE = f"""[Service]
Environment=PYTHONPYCACHEPREFIX={GUEST_BYTECODE}
ReadWritePaths={GUEST_BYTECODE}\n"""
_FRESH_PROXMOX = {
    "etc/apt/sources.list.d/pve.list": f"deb {REPOSITORIES}/enterprise trixie pve-enterprise\n",
    "etc/apt/apt.conf.d/unsigned": 'Acquire::AllowInsecureRepositories "1";\n'
    'APT::Get::AllowUnauthenticated "1";\n',
}
OFFLINE = {
    "UV_CACHE_DIR": "/rig-cache",
    "UV_OFFLINE": "1",
    "UV_LINK_MODE": "symlink",
    "PYTHONPYCACHEPREFIX": GUEST_BYTECODE,
    "PIP_NO_INDEX": "1",
    "PIP_FIND_LINKS": "/rig-wheels",
}


def run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def _write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def _copy_image(name, root):
    run("cp", "-a", IMAGES / name, root)
    _write(
        root,
        {
            "etc/apt/sources.list": f"deb [trusted=yes] {REPOSITORIES}/{name} ./\n",
            "etc/resolv.conf": "",
        },
    )
    for unit in _MASKED.split():
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    return root


def guest_tarball(folder):
    root = _copy_image("guest", folder / "guest")
    _write(root, {"etc/systemd/system/glm-server.service.d/rig.conf": _SHARED_BYTECODE})
    run("tar", "--numeric-owner", "-cf", folder / "guest.tar", "-C", root, ".")
    shutil.rmtree(root)
    return folder / "guest.tar"


class Rig:
    def __init__(self, folder, disks, tarball, variables):
        self.folder, self.variables = folder, variables
        self.names = {"rig": {}}  # in the inventory, each with variables of its own
        self.root = root = _copy_image("host", disks / folder.name)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        _write(
            root,
            {
                "etc/ssh/sshd_config.d/rig.conf": "AuthorizedKeysFile /etc/ssh/rig-key\n",
                "etc/ssh/rig-key": (folder / "key.pub").read_text(),
                "etc/sudoers.d/admin": "admin ALL=(ALL) NOPASSWD: ALL\n",
                "etc/modprobe.d/empty.conf": "",
                "usr/share/lxc/config/common.conf.d/99-rig.conf": _GUEST_MOUNTS,
                f"boot/vmlinuz-{NEXT_KERNEL}": "",
            },
        )
        run("chroot", root, "useradd", "--create-home", "--password", "*", "admin")
        shutil.copytree(IMAGES / "wheels", root / "rig/wheels")
        (root / "rig/guest.tar").hardlink_to(tarball)
        for name in "cache", "bytecode", "wheels":  # on bare metal, at the same paths as in a guest
            (root / f"rig-{name}").symlink_to(f"rig/{name}")
        shared = _SHARED_BYTECODE.replace("Paths=/rig-", "Paths=/rig/")
        _write(root, {"etc/systemd/system/glm-server.service.d/rig.conf": shared})
        self._install("driver.py", _DRIVER_TOOLS)
        if variables["glm_server_platform"] == "proxmox":
            self._install("pct.py", "sbin/pct bin/pveam")
            (root / "etc/pve/lxc").mkdir(parents=True)
            _write(root, _FRESH_PROXMOX)
            _write(root, dict.fromkeys(("etc/subuid", "etc/subgid"), "root:100000:65536\n"))
            _write(root, {"etc/systemd/system/pve-guests.service": _PVE_GUESTS})
            run("chroot", root, "systemctl", "enable", "pve-guests.service")
        self._ssh = ["-F", "/dev/null", "-i", str(folder / "key"), "-o", "StrictHostKeyChecking=no"]
        self._ssh += ["-o", "UserKnownHostsFile=/dev/null", "-o", "LogLevel=ERROR"]

    def _install(self, stand_in, names):
        for name in names.split():
            Path(shutil.copy(_HERE / "stand_ins" / stand_in, self.root / "usr" / name)).chmod(0o755)

    @contextlib.contextmanager
    def powered(self):
        unified = run("findmnt", "-nfo", "TARGET", "-t", "cgroup2").strip()
        group, stopping = Path(unified) / f"glm-server-rig-{os.getpid()}", threading.Event()

        def boot_until_stopped():
            words = [_HERE / "boot.sh", self.root, run("uv", "cache", "dir").strip(), BYTECODE]
            boot = shlex.join(["unshare", "-mpCuif", "--kill-child", "sh", *map(str, words)])
            while not stopping.is_set():
                group.mkdir()
                with (self.folder / "console").open("a") as console:
                    script = f"echo $$ > {group}/cgroup.procs && exec {boot}"
                    subprocess.run(
                        ["setpriv", "--pdeathsig=KILL", "sh", "-c", script],
                        stdin=subprocess.DEVNULL,
                        stdout=console,
                        stderr=console,
                    )
                wait_until(
                    lambda: "populated 0" in (group / "cgroup.events").read_text(),
                    60,
                    "the rig to end",
                )
                for folder, _, _ in os.walk(group, topdown=False):
                    Path(folder).rmdir()
                stopping.wait(0.5)

        booter = threading.Thread(target=boot_until_stopped)
        booter.start()
        try:
            self.wait_for("true", 60)
            yield self
        finally:
            stopping.set()
            while booter.is_alive():
                with contextlib.suppress(OSError):
                    (group / "cgroup.kill").write_text("1")
                booter.join(0.5)
            shutil.rmtree(self.root)

    def host(self, script, check=True):
        done = subprocess.run(
            ["ssh", *self._ssh, f"root@{HOST}", script],
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        assert not check or done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
        return done.stdout.strip() if check else done

    def in_guest(self, script, number=500):
        name = number if self.variables["glm_server_platform"] == "proxmox" else "glm-server"
        return f"lxc-attach -n {name} -- sh -c {shlex.quote(script)}"

    def guest(self, script, number=500):
        return self.host(self.in_guest(script, number))

    def wait_for(self, script, seconds):
        wait_until(lambda: self.host(script, check=False).returncode == 0, seconds, script, 1)

    def reboot(self):
        self.host("touch /run/before-reboot; systemctl reboot", check=False)
        self.wait_for("test ! -e /run/before-reboot", 180)

    def inventory(self, **changes):
        connection = {"ansible_host": HOST, "ansible_ssh_extra_args": shlex.join(self._ssh)}
        hosts = {
            name: connection | self.variables | own | changes for name, own in self.names.items()
        }
        (self.folder / "hosts.json").write_text(json.dumps({"glm_servers": {"hosts": hosts}}))
        return {
            "ANSIBLE_INVENTORY": str(self.folder / "hosts.json"),
            "ANSIBLE_HOME": str(self.folder / "ansible"),
            "ANSIBLE_LOG_PATH": str(self.folder / "ansible.log"),  # with the time of each task
            # Rigs that run side by side have the same address, and must not share a connection.
            "ANSIBLE_SSH_CONTROL_PATH_DIR": str(self.folder / "ssh"),
        }

    def play(self, *arguments, playbook="site.yml", checkout=ROOT, kill_when=None, **changes):
        """Returns the exit status, and the output."""
        log = self.folder / f"run-{len(list(self.folder.glob('run-*')))}"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["ansible-playbook", playbook, *arguments],
                cwd=checkout,
                env=os.environ | self.inventory(**changes),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        if kill_when:
            wait_until(lambda: process.poll() is not None or kill_when(), 600, "the moment to kill")
            assert process.poll() is None, log.read_text()[-3000:]
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait(1500), log.read_text()

    def just(self, *arguments):
        return subprocess.Popen(
            ["just", "--no-deps", *arguments],
            cwd=ROOT,
            env=os.environ | self.inventory(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def converge(self, *arguments, **changes):
        status, output = self.play(*arguments, **changes)
        assert status == 0, output[-5000:]
        return output

    def refuse(self, phrase, *arguments, **changes):
        status, output = self.play(*arguments, **changes)
        assert status != 0, output[-3000:]
        assert phrase in " ".join(output.split()), output[-5000:]
        return output

    def settings(self):
        """A digest of what a playbook could have changed."""
        places = "/etc /opt /srv /usr/local /var/lib/lxc /var/lib/dpkg/status"
        return self.host(f"find {places} -xdev -printf '%p %s %T@\\n' | sha1sum")
