"""Runs a command, and keeps its environment off every command line and log."""

from __future__ import annotations

import os

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.glm_environment import ENV_ARGUMENT, environment_of

DOCUMENTATION = """
module: glm_run
short_description: Run a command with its words and variables taken as text
options:
  argv: {description: The command., type: list, elements: str, required: true}
  env: {description: Its environment., type: json, default: '{}'}
  hf_token: {description: Becomes HF_TOKEN., type: str, default: ''}
"""
_ARGUMENTS = {
    "argv": {"type": "list", "elements": "str", "required": True},
    **ENV_ARGUMENT,
    "hf_token": {"type": "str", "default": "", "no_log": True},
}


def main() -> None:
    module = AnsibleModule(_ARGUMENTS, supports_check_mode=True)
    environment = environment_of(module)
    if token := module.params["hf_token"]:
        environment["HF_TOKEN"] = token
    os.umask(0o022)  # the service's user reads what root downloads
    status, output, errors = module.run_command(
        module.params["argv"], environ_update=environment, expand_user_and_vars=False, cwd="/"
    )
    last_lines = "\n".join(errors.splitlines()[:1] + errors.splitlines()[1:][-20:])
    module.exit_json(
        changed=False, failed=status != 0, rc=status, stdout=output.strip(), msg=last_lines
    )


if __name__ == "__main__":
    main()
