#!/usr/bin/python3
"""Stands in for Proxmox's `pct` and `pveam`, over real LXC.

As documented for the real one: a device defaults to mode 0660, is looked up at each start, and
aborts the start if missing; memory defaults to 512; raw lxc keys cannot be set, and count only
above the first snapshot; a change to a running container waits for a restart; a mount's source
may hold no symlink, and is bound without what is mounted below it; `exec` has a short PATH.
"""

import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

CACHE = Path("/var/lib/vz/template/cache")
MACHINE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
# Only this one starts.
TEMPLATE = f"debian-12-standard_12.10-1_{MACHINE}.tar"
OTHERS = f"debian-12-standard_12.9-1_{MACHINE}.tar", "debian-12-standard_12.11-1_riscv64.tar"
SETTABLE = r"onboot|features|hostname|memory|nameserver|tags|unprivileged|(net|dev|mp)\d+"


def run(*command):
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)


def properties(value):
    return dict(
        part.split("=", 1) if re.match(r"[\w-]+=", part) else ("", part)
        for part in value.split(",")
    )


class Container:
    def __init__(self, number):
        self.id, self.file = number, Path(f"/etc/pve/lxc/{number}.conf")
        self.folder = Path("/var/lib/lxc") / number
        self.root = self.folder / "rootfs"

    def read(self):
        if not self.file.exists():
            sys.exit(f"Configuration file 'nodes/rig/lxc/{self.id}.conf' does not exist")
        live, *snapshots = re.split(r"(?m)^(?=\[)", self.file.read_text())
        return dict(re.findall(r"(?m)^([\w.]+): (.*)$", live)), "".join(snapshots)

    def write(self, keys, snapshots=""):
        self.file.write_text(
            "".join(f"{k}: {v}\n" for k, v in sorted(keys.items())) + f"\n{snapshots}"
        )

    def create(self, template, *flags):
        assert not self.file.exists()
        options = dict(zip(flags[::2], flags[1::2], strict=True))
        storage, size = options.pop("--rootfs").split(":")
        self.root.mkdir(parents=True, exist_ok=True)
        run(
            "tar",
            "--numeric-owner",
            "-xpf",
            CACHE / template.removeprefix("local:vztmpl/"),
            "-C",
            self.root,
        )
        self.write({"memory": 512, "rootfs": f"{storage}:vm-{self.id}-disk-0,size={size}G"})
        self.set(*(word for pair in options.items() for word in pair))

    def set(self, *flags):
        keys, snapshots = self.read()
        for flag, value in zip(flags[::2], flags[1::2], strict=True):
            if flag == "--delete":
                keys = {key: text for key, text in keys.items() if key not in value.split(",")}
            elif re.fullmatch(f"--({SETTABLE})", flag):
                is_new_card = flag.startswith("--net") and "hwaddr" not in value
                card = f",hwaddr=BC:24:11:00:00:{self.id[-2:]},type=veth"
                keys[flag[2:]] = value + card * is_new_card
            else:
                sys.exit(f"Unknown option: {flag[2:]}")
        self.write(keys, snapshots)

    def resize(self, _disk, size):
        keys, snapshots = self.read()
        self.write(
            keys | {"rootfs": re.sub(r"size=\w+", f"size={size}", keys["rootfs"])}, snapshots
        )

    def start(self):
        keys, _ = self.read()
        assert keys["unprivileged"] == "1"
        lines = [
            f"lxc.include = /usr/share/lxc/config/{name}.conf" for name in ("common", "userns")
        ]
        lines += [f"lxc.idmap = {kind} 0 100000 65536" for kind in "ug"]
        lines += [f"lxc.rootfs.path = dir:{self.root}", "lxc.rootfs.options = idmap=container"]
        lines += [f"lxc.uts.name = {keys.get('hostname', 'CT')}", "lxc.mount.auto = sys:mixed"]
        for key, value in keys.items():
            setting = properties(value)
            if key.startswith("lxc."):
                lines.append(f"{key} = {value}")
            elif key.startswith("dev"):
                lines.append(self._device(Path(setting[""]), int(setting.get("mode", "0660"), 8)))
            elif key.startswith("mp"):
                bound = self._bound(key, Path(setting[""]))
                source, target = (it.replace(" ", "\\040") for it in (bound, setting["mp"]))
                mode = "ro" if setting.get("ro") == "1" else "rw"
                lines.append(f"lxc.mount.entry = {source} {target[1:]} none bind,{mode},create=dir")
            elif key == "net0":
                lines += self._network(setting)
        (self.folder / "config").write_text("\n".join(lines) + "\n")
        run("systemctl", "start", f"lxc@{self.id}.service")
        run("lxc-wait", "-n", self.id, "-s", "RUNNING", "-t", 30)

    def _bound(self, key, source):
        if source.resolve() != source:
            sys.exit(f"symlink encountered at: {source}")
        (staged := Path(f"/run/pve-staged/{self.id}-{key}")).mkdir(parents=True, exist_ok=True)
        subprocess.run(["umount", staged], capture_output=True)
        run("mount", "--bind", "--make-private", source, staged)
        return str(staged)

    def _device(self, path, mode):
        if not path.exists():
            sys.exit(f"Device {path} does not exist")
        copy = Path(f"/dev/.passthrough-{self.id}-{path.name}")
        copy.unlink(missing_ok=True)
        os.mknod(copy, stat.S_IFCHR, path.stat().st_rdev)
        copy.chmod(mode)
        os.chown(copy, 100_000, 100_000)
        return f"lxc.mount.entry = {copy} dev/{path.name} none bind,create=file"

    def _network(self, card):
        network = f"[Match]\nName=eth0\n[Network]\nAddress={card['ip']}\n"
        (self.root / "etc/systemd/network/eth0.network").write_text(network)
        run("systemctl", "--quiet", "--root", self.root, "enable", "systemd-networkd")
        settings = {
            "type": "veth",
            "name": card["name"],
            "link": card["bridge"],
            "flags": "up",
            "hwaddr": card["hwaddr"],
        }
        return [f"lxc.net.0.{key} = {value}" for key, value in settings.items()]

    def shutdown(self, *_):
        run("systemctl", "stop", f"lxc@{self.id}.service")

    def status(self):
        self.read()
        state = subprocess.run(["lxc-info", "-sHn", self.id], capture_output=True).stdout
        print("status:", "running" if b"RUNNING" in state else "stopped")

    def exec(self, _dashes, *command):
        os.environ["PATH"] = "/sbin:/bin:/usr/sbin:/usr/bin"
        os.execvp("lxc-attach", ["lxc-attach", "-n", self.id, "--keep-env", "--", *command])

    def destroy(self, *_):
        shutil.rmtree(self.folder)
        self.file.unlink()


def pveam(verb, *words):
    if verb == "available":
        for name in sorted((TEMPLATE, *OTHERS)):
            print(f"{'system':15} {name:60} {name.split('_')[-1].removesuffix('.tar')}")
    elif verb == "download":
        CACHE.mkdir(parents=True, exist_ok=True)
        (CACHE / words[1]).symlink_to("/rig/guest.tar" if words[1] == TEMPLATE else "/dev/null")
    elif verb == "list":
        print("NAME SIZE", *(f"local:vztmpl/{path.name} 1MB" for path in CACHE.glob("*")), sep="\n")


if Path(sys.argv[0]).name == "pveam":
    pveam(*sys.argv[1:])
elif sys.argv[1] == "startall":  # for pve-guests.service
    for container in (Container(path.stem) for path in Path("/etc/pve/lxc").glob("*.conf")):
        if container.read()[0].get("onboot") == "1":
            container.start()
else:
    getattr(Container(sys.argv[2]), sys.argv[1])(*sys.argv[3:])
