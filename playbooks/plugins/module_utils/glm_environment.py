"""Variables for a module's commands, which may hold tokens and passwords.

A task's `environment` would show them on command lines, and so in -vvv and sudo's log.
"""

from __future__ import annotations

import json
from typing import Any

# One text, since Ansible would blank each value of a secret mapping, even "1", in all output.
ENV_ARGUMENT = {"env": {"type": "json", "default": "{}", "no_log": True}}


def environment_of(module: Any) -> dict[str, str]:
    return {name: str(value) for name, value in json.loads(module.params["env"]).items()}
