"""Gives each variable its type. Ansible only checks that it could: "false" stays true to `when`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

_PREFIX = "glm_server_"


def typed_settings(variables: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """By their names without the prefix. `options` is the role's argument specification."""
    # As a path, it would be expanded with this machine's home and variables.
    texts = {name: {"type": "str"} for name, it in options.items() if it["type"] == "path"}
    validated = ArgumentSpecValidator({**options, **texts}).validate(dict(variables))
    return {name.removeprefix(_PREFIX): it for name, it in validated.validated_parameters.items()}


class FilterModule:
    def filters(self) -> dict[str, Callable[..., object]]:
        return {"glm_typed_settings": typed_settings}
