"""A Proxmox VE container, by way of `pct`."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import Any

_TAG = "glm-server"
_MEMLOCK = "lxc.prlimit.memlock"


def _properties(value: str) -> dict[str, str]:
    """Of a value such as `/dev/x,mode=0666`. The part with no name is under ''."""
    parts = (re.fullmatch(r"(?s)(?:([\w-]+)=)?(.*)", part) for part in value.split(","))
    found = {match[1] or "": match[2] for match in parts if match}
    return {"" if key in ("path", "volume") else key: text for key, text in found.items()}


def newest_template(listing: str, wanted: str, architecture: str) -> str | None:
    """Of what `pveam` lists. A name ends in its architecture, and a third column may say it too."""
    names = [
        word
        for line in listing.splitlines()
        if set(re.findall(r"[_ ](amd64|arm64|armhf|i386|riscv64)\b", line)) <= {architecture}
        for word in line.split()
        if wanted in word and ".tar" in word
    ]
    return max(names, key=lambda name: [*map(int, re.findall(r"\d+", name))], default=None)


class ProxmoxGuest:
    def __init__(self, module: Any, mounts: list[Any]) -> None:
        self._module, self._id = module, module.params["name"]
        self._settings, self._mounts = module.params["settings"], mounts
        self._file = Path(f"/etc/pve/lxc/{self._id}.conf")
        self.attach = ["pct", "exec", self._id, "--"]

    def _run(self, *command: object) -> str:
        return str(
            self._module.run_command(
                list(map(str, command)), check_rc=True, expand_user_and_vars=False
            )[1]
        )

    def _current(self) -> dict[str, str]:
        live = re.split(r"(?m)^\[", self._file.read_text())[0]  # snapshots follow
        return dict(re.findall(r"(?m)^([\w.]+)\s*[:=] *(.*)$", live))

    def exists(self) -> bool:
        return self._file.exists()

    def is_ours(self) -> bool:
        return _TAG in re.split("[;, ]", self._current().get("tags", ""))

    def is_running(self) -> bool:
        return "running" in self._run("pct", "status", self._id)

    def start(self) -> None:
        self._run("pct", "start", self._id)

    def stop(self) -> None:
        self._run("pct", "shutdown", self._id, "--timeout", 120, "--forceStop", 1)

    def destroy(self) -> None:
        self._run("pct", "destroy", self._id, "--purge", 1)

    def create(self) -> None:
        settings = self._settings
        self._run(
            *("pct", "create", self._id, self._template(), "--unprivileged", 1, "--tags", _TAG),
            *("--rootfs", f"{settings['storage']}:{settings['disk_gib']}"),
        )

    def _template(self) -> str:
        wanted = self._settings["image"] or "ubuntu-24.04-standard"
        if ":vztmpl/" in wanted or wanted.startswith("/"):
            return str(wanted)

        architecture = self._run("dpkg", "--print-architecture").strip()

        def newest(*listing: str) -> str | None:
            return newest_template(self._run("pveam", *listing), wanted, architecture)

        if not newest("list", "local"):
            self._run("pveam", "update")
            if not (offered := newest("available", "--section", "system")):
                self._module.fail_json(
                    msg=f"`pveam available` offers no {wanted} for {architecture}; "
                    "set glm_server_guest_image."
                )
            self._run("pveam", "download", "local", offered)
        return str(newest("list", "local"))

    def _changes(self) -> dict[str, str | None]:
        """The keys that differ; None removes one."""
        settings, current = self._settings, self._current()
        # nesting lets systemd sandbox the service.
        wanted = {"onboot": "1", "features": "nesting=1", _MEMLOCK: settings["memlock"]}
        devices = [f"{node},mode=0666" for node in settings["devices"]]
        mounts = [f"{it.source},mp={it.target},ro={int(it.mode == 'ro')}" for it in self._mounts]
        for path in (it.source for it in self._mounts if "," in it.source):
            self._module.fail_json(
                msg=f"Proxmox cannot mount {path}. Rename it, without the comma."
            )
        ours = ("/dev/nvidia", *(f"{folder}/" for folder in settings["mounts"]))
        changes: dict[str, str | None] = {}
        for prefix, place, values in (("dev", "", devices), ("mp", "mp", mounts)):
            used = {
                _properties(v).get(place, ""): k
                for k, v in current.items()
                if re.fullmatch(rf"{prefix}\d+", k)
            }
            # Proxmox mounts in the order of their keys, so each gets one past its parent's.
            keys: dict[str, int] = {}
            for value in values:
                path = _properties(value)[place]
                first = 1 + max(
                    (n for it, n in keys.items() if path.startswith(f"{it}/")), default=-1
                )
                taken = {*current, *wanted}
                key = used.pop(path, "")
                if not key or int(key.removeprefix(prefix)) < first:
                    changes |= {key: None} if key else {}
                    key = next(
                        k for n in itertools.count(first) if (k := f"{prefix}{n}") not in taken
                    )
                wanted[key], keys[path] = value, int(key.removeprefix(prefix))
            if self.is_ours():
                changes |= {key: None for path, key in used.items() if path.startswith(ours)}
        if self.is_ours():
            gateway = f",gw={settings['gateway']}" if settings["gateway"] else ""
            wanted |= {
                "hostname": settings["hostname"],
                "memory": str(settings["memory_mib"]),
                "net0": f"name=eth0,bridge={settings['bridge']},ip={settings['address']}{gateway}",
            }
            wanted |= {"nameserver": settings["dns"]} if settings["dns"] else {}
            size = re.search(r"size=(\d+)G", current["rootfs"])
            if size and int(size[1]) < settings["disk_gib"]:
                changes["rootfs"] = f"{settings['disk_gib']}G"
        for key, value in wanted.items():
            # Proxmox adds properties of its own, such as the MAC address; they stay.
            stored = _properties(current[key]) if key in current else {}
            merged = stored | _properties(value)
            if merged != stored:
                changes[key] = ",".join(f"{k}={v}" if k else v for k, v in merged.items())
        return changes

    def configuration(self) -> tuple[str, str]:
        current = self._current()
        before, after = (
            "".join(f"{key}: {value}\n" for key, value in sorted(keys.items()) if value is not None)
            for keys in (current, current | self._changes())
        )
        return before, after

    def configure(self) -> None:
        changes = self._changes()
        if size := changes.pop("rootfs", None):
            self._run("pct", "resize", self._id, "rootfs", size)
        if limit := changes.pop(_MEMLOCK, None):
            # pct cannot set a raw key, and /etc/pve refuses the chmod that atomic writes make.
            live, *snapshots = re.split(r"(?m)^(?=\[)", self._file.read_text())
            live = re.sub(rf"(?m)^{_MEMLOCK}\b.*\n", "", live).rstrip("\n")
            self._file.write_text(f"{live}\n{_MEMLOCK}: {limit}\n\n{''.join(snapshots)}")
        flags = [word for key, value in changes.items() if value for word in (f"--{key}", value)]
        if removed := [key for key, value in changes.items() if value is None]:
            flags += ["--delete", ",".join(removed)]
        if flags:
            self._run("pct", "set", self._id, *flags)
