"""Reaches a container through its host, so that the container needs no sshd."""

from __future__ import annotations

import shlex
import subprocess
from pathlib import Path
from typing import Any

import yaml
from ansible.errors import AnsibleError
from ansible.plugins.connection import ssh

_documentation = yaml.safe_load(ssh.DOCUMENTATION)
_documentation["name"] = "glm_attach"
_documentation["options"] |= {
    "attach": {
        "description": "The command that runs its arguments in the guest.",
        "type": "list",
        "vars": [{"name": "__glm_server_attach"}],
    },
    "host_connection": {
        "description": "How the host is reached: ssh or local.",
        "vars": [{"name": "__host_connection"}],
    },
}
# Ansible reads the options from this at run time; a plain assignment would have to be a literal.
globals().update(DOCUMENTATION=yaml.safe_dump(_documentation))


class Connection(ssh.Connection):
    transport = "glm_attach"

    def exec_command(
        self, cmd: str, in_data: bytes | None = None, sudoable: bool = True
    ) -> tuple[int, bytes, bytes]:
        attached = shlex.join([*self.get_option("attach"), "/bin/sh", "-c", cmd])
        on_host = f'$([ "$(id -u)" = 0 ] || echo sudo -n) {attached}'
        if self.get_option("host_connection").endswith("local"):
            done = subprocess.run(
                ["/bin/sh", "-c", on_host], input=in_data or b"", capture_output=True
            )
            return done.returncode, done.stdout, done.stderr
        # Not sudoable, or ssh would ask for a terminal.
        result: tuple[int, bytes, bytes] = super().exec_command(on_host, in_data, sudoable=False)
        return result

    def put_file(self, in_path: str, out_path: str) -> Any:
        data = Path(in_path).read_bytes()
        self._transfer(f"head -c {len(data)} > {shlex.quote(out_path)}", data)

    def fetch_file(self, in_path: str, out_path: str) -> Any:
        Path(out_path).write_bytes(self._transfer(f"cat {shlex.quote(in_path)}"))

    def _transfer(self, command: str, data: bytes | None = None) -> bytes:
        status, output, errors = self.exec_command(command, data)
        if status:
            raise AnsibleError(f"{command} failed in the guest: {errors.decode(errors='replace')}")
        return output
