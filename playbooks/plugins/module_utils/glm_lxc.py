"""A plain LXC container. Our settings live in a file that its own config includes."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

_MARK = "# Created by glm-server's playbook, which may destroy it.\n"
_FIRST_ID, _IDS = 100_000, 65_536
_BASE = f"""{_MARK}lxc.include = /usr/share/lxc/config/common.conf
lxc.include = /usr/share/lxc/config/userns.conf
lxc.idmap = u 0 {_FIRST_ID} {_IDS}
lxc.idmap = g 0 {_FIRST_ID} {_IDS}
# With a writable /sys, systemd-networkd waits for a udev that does not run.
lxc.mount.auto = sys:mixed
# Nesting lets systemd sandbox the service.
lxc.apparmor.profile = generated
lxc.apparmor.allow_nesting = 1
"""


class LxcGuest:
    def __init__(self, module: Any, mounts: list[Any]) -> None:
        self._module, self._name = module, module.params["name"]
        self._settings, self._mounts = module.params["settings"], mounts
        self._folder = Path("/var/lib/lxc") / self._name
        self._config, self._root = self._folder / "config", self._folder / "rootfs"
        self.attach = ["lxc-attach", "--clear-env", "--name", self._name, "--"]

    def _run(self, *command: object) -> str:
        return str(
            self._module.run_command(
                list(map(str, command)), check_rc=True, expand_user_and_vars=False
            )[1]
        )

    def exists(self) -> bool:
        return self._folder.exists()

    def is_ours(self) -> bool:
        return self._config.exists() and _MARK in self._config.read_text()

    def is_running(self) -> bool:
        return "RUNNING" in self._run("lxc-info", "--state", "--name", self._name)

    def start(self) -> None:
        # The autostart may get there first, and lxc@ stops a guest that it finds running.
        self._module.run_command(["systemctl", "start", "lxc.service"])  # lxc@ only wants it, too
        if not self.is_running():
            # In a unit, so that it outlives the ssh session's cgroup.
            self._run("systemctl", "start", f"lxc@{self._name}.service")
        self._run("lxc-wait", "--name", self._name, "--state", "RUNNING", "--timeout", 60)

    def stop(self) -> None:
        self._run("lxc-stop", "--name", self._name, "--timeout", 120)
        self._run("systemctl", "stop", f"lxc@{self._name}.service")

    def destroy(self) -> None:
        self._run("lxc-destroy", "--name", self._name)

    def create(self) -> None:
        """Built aside and renamed, so that an interrupted run leaves no half of a container."""
        aside = self._folder.parent / ".glm-server-new"
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir(parents=True)
        for ids in map(Path, ("/etc/subuid", "/etc/subgid")):
            if (line := f"root:{_FIRST_ID}:{_IDS}\n") not in (
                text := ids.read_text() if ids.exists() else ""
            ):
                ids.write_text(text + line)
        built, image = aside / self._name, self._settings["image"] or "ubuntu/noble"
        if image.startswith("/"):
            (built / "rootfs").mkdir(parents=True)
            self._run("tar", "--numeric-owner", "-xpf", image, "-C", built / "rootfs")
        else:
            distribution, _, release = image.partition("/")
            architecture = self._run("dpkg", "--print-architecture").strip()
            self._run(
                *("lxc-create", "-P", aside, "-n", self._name, "-f", "/dev/null", "-t", "download"),
                *("--", "-d", distribution, "-r", release, "-a", architecture),
            )
        # The mount maps the owners, so the files on disk keep the image's.
        root = f"lxc.rootfs.path = dir:{self._root}\nlxc.rootfs.options = idmap=container\n"
        (built / "config").write_text(_BASE + root)
        shutil.chown(built, _FIRST_ID, 0)
        built.chmod(0o770)
        built.rename(self._folder)
        aside.rmdir()

    def _files(self) -> dict[Path, str]:
        settings, ours = self._settings, self._folder / "glm-server.conf"
        # Bound and not optional: each start takes the nodes' current majors, or fails.
        binds = [(node, node, "bind,create=file") for node in settings["devices"]]
        # A user namespace may not part a folder from what is mounted below it.
        binds += [
            (it.source, it.target, f"{'rbind' if it.has_children else 'bind'},{it.mode},create=dir")
            for it in self._mounts
        ]
        lines = ["lxc.start.auto = 1", f"lxc.prlimit.memlock = {settings['memlock']}"]
        for *paths, options in binds:
            source, target = (it.replace("\\", "\\134").replace(" ", "\\040") for it in paths)
            lines.append(f"lxc.mount.entry = {source} {target[1:]} none {options} 0 0")
        include, config = f"lxc.include = {ours}\n", self._config.read_text()
        files = {self._config: config if include in config else f"{config.rstrip()}\n{include}"}
        if self.is_ours():
            lines += [
                f"lxc.uts.name = {settings['hostname']}",
                "lxc.net.0.type = veth",
                "lxc.net.0.name = eth0",
            ]
            lines += [f"lxc.net.0.link = {settings['bridge']}", "lxc.net.0.flags = up"]
            if settings["limits_memory"]:
                lines.append(f"lxc.cgroup2.memory.max = {settings['memory_mib']}M")
            files[self._root / "etc/systemd/network/05-glm-server.network"] = self._network()
        return {ours: "".join(f"{line}\n" for line in lines)} | files

    def _network(self) -> str:
        settings = self._settings
        address = "DHCP=ipv4" if settings["address"] == "dhcp" else f"Address={settings['address']}"
        optional = [
            f"{key}={settings[key.lower()]}" for key in ("Gateway", "DNS") if settings[key.lower()]
        ]
        return "\n".join(["[Match]", "Name=eth0", "[Network]", address, *optional, ""])

    def configuration(self) -> tuple[str, str]:
        files = self._files()
        return "".join(path.read_text() for path in files if path.exists()), "".join(files.values())

    def configure(self) -> None:
        for path, text in self._files().items():
            if not path.parent.resolve().is_relative_to(self._folder.resolve()):
                self._module.fail_json(msg=f"{path} leads out of the container; remove that link.")
            staged = self._folder / "staged"
            staged.write_text(text)
            staged.chmod(0o644)
            shutil.move(staged, path)
        if self.is_ours():
            self._run("systemctl", "--root", self._root, "enable", "systemd-networkd.service")
