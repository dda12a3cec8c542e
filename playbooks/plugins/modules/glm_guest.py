"""Creates, configures and removes the guest, on Proxmox VE or plain LXC."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.glm_lxc import LxcGuest
from ansible.module_utils.glm_mounts import mounted_paths, mounts_for
from ansible.module_utils.glm_proxmox import ProxmoxGuest

DOCUMENTATION = """
module: glm_guest
short_description: Manage the container that serves the model
description: See the argument spec of the role glm_server for what each setting means.
options:
  platform: {description: The manager., type: str, required: true, choices: [proxmox, lxc]}
  name: {description: The id on Proxmox; else the name., type: str, required: true}
  adopt: {description: Allow changes to someone else's container., type: bool, default: false}
  state: {description: The goal., type: str, default: started, choices: [started, queried, absent]}
  settings: {description: 'Devices, mounts, network, disk and memory.', type: dict, default: {}}
"""
_ARGUMENTS = {
    "platform": {"type": "str", "required": True, "choices": ["proxmox", "lxc"]},
    "name": {"type": "str", "required": True},
    "adopt": {"type": "bool", "default": False},
    "state": {"type": "str", "default": "started", "choices": ["started", "queried", "absent"]},
    "settings": {"type": "dict", "default": {}},
}


def _has_stale_nodes(module: Any, guest: Any) -> bool:
    """A guest keeps the nodes that it started with, whatever the driver's majors are now."""
    nodes = [node for node in module.params["settings"]["devices"] if Path(node).exists()]
    numbers = [Path(node).stat().st_rdev for node in nodes]
    on_host = [f"{os.major(number):x}:{os.minor(number):x}" for number in numbers]
    return (
        bool(nodes)
        and module.run_command([*guest.attach, "stat", "-c%t:%T", *nodes])[1].split() != on_host
    )


def _start(module: Any, guest: Any) -> dict[str, Any]:
    is_new = not guest.exists()
    if is_new and module.check_mode:
        return {
            "changed": True,
            "diff": {"prepared": f"create the guest {module.params['name']}\n"},
        }
    if is_new:
        guest.create()
    before, after = guest.configuration()
    must_stop = guest.is_running() and (before != after or _has_stale_nodes(module, guest))
    changed = must_stop or not guest.is_running()
    if not module.check_mode:
        if must_stop:
            guest.stop()
        if before != after:
            guest.configure()
        if changed:
            guest.start()
    return {"changed": changed, "diff": {"before": before, "after": after}}


def _remove(module: Any, guest: Any) -> dict[str, Any]:
    is_removed = guest.exists() and guest.is_ours()
    if is_removed and not module.check_mode:
        if guest.is_running():
            guest.stop()
        guest.destroy()
    return {"changed": is_removed}


def main() -> None:
    module = AnsibleModule(_ARGUMENTS, supports_check_mode=True)
    options = module.params
    mounts = mounts_for(options["settings"].get("mounts", {}), mounted_paths())
    guest = (ProxmoxGuest if options["platform"] == "proxmox" else LxcGuest)(module, mounts)
    if guest.exists() and not guest.is_ours() and not options["adopt"]:
        module.fail_json(
            msg=f"The container {options['name']} was not created by this playbook, so it is left "
            "alone. Choose another glm_server_guest_id or glm_server_guest_name, or set "
            "glm_server_guest_adopt to install into it."
        )
    actions = {"started": _start, "absent": _remove, "queried": lambda *_: {"changed": False}}
    result = actions[options["state"]](module, guest)
    module.exit_json(**result, exists=guest.exists(), running=guest.exists() and guest.is_running())


if __name__ == "__main__":
    main()
