"""Asks apt which packages can be had. It reads into a scratch folder, so nothing changes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.glm_environment import ENV_ARGUMENT, environment_of

DOCUMENTATION = """
module: glm_apt_probe
short_description: Find the packages that no repository offers
options:
  packages: {description: NAME or NAME=VERSION., type: list, elements: str, required: true}
  sources: {description: A repository in deb822 form., type: str, default: ''}
  env: {description: The environment of apt., type: json, default: '{}'}
  alone:
    description: Ask only that one. Else it is added to the host's, if those lack something.
    type: bool
    default: false
"""
_ARGUMENTS = {
    "packages": {"type": "list", "elements": "str", "required": True},
    "sources": {"type": "str", "default": ""},
    "alone": {"type": "bool", "default": False},
    **ENV_ARGUMENT,
}


def _is_installed(module: Any, name: str) -> bool:
    state = module.run_command(
        ["dpkg-query", "--show", "--showformat=${db:Status-Status}", name],
        expand_user_and_vars=False,
    )
    return bool(state[1] == "installed")


def _missing(module: Any, packages: list[str], sources: str) -> tuple[list[str], list[str]]:
    """Those that are not offered, and apt's complaints. With no `sources`, it asks the host's."""
    if not packages:
        return [], []
    with tempfile.TemporaryDirectory() as name:
        (scratch := Path(name)).chmod(0o755)  # apt downloads as a user of its own
        for folder in "lists/partial", "sources":
            (scratch / folder).mkdir(parents=True)
        settings = {"Dir::State::Lists": scratch / "lists", "Dir::Cache": scratch}
        if sources:
            (scratch / "sources/probe.sources").write_text(sources)
            settings["Dir::Etc::SourceParts"] = scratch / "sources"
            settings["Dir::Etc::SourceList"] = Path("/dev/null")
        options = [f"-o{key}={value}" for key, value in settings.items()]
        errors = module.run_command(["apt-get", "-q", *options, "update"])[2]
        names = [package.partition("=")[0] for package in packages]
        listing = module.run_command(["apt-cache", *options, "madison", *names])[1]
    rows = [[cell.strip() for cell in line.split("|")] for line in listing.splitlines()]
    offered = {row[0] for row in rows}
    offered |= {f"{row[0]}={row[1].rpartition(':')[2].partition('-')[0]}" for row in rows}
    complaints = [line for line in errors.splitlines() if "Failed to fetch" in line]
    return [package for package in packages if package not in offered], complaints


def main() -> None:
    module = AnsibleModule(_ARGUMENTS, supports_check_mode=True)
    module.run_command_environ_update = environment_of(module) | {"LC_ALL": "C"}
    missing, sources = module.params["packages"], module.params["sources"]
    complaints: list[str] = []
    if not module.params["alone"]:
        wanted = [name for name in missing if not _is_installed(module, name)]
        missing, complaints = _missing(module, wanted, "")
    if needs_sources := bool(missing and sources):
        missing, complaints = _missing(module, missing, sources)
    module.exit_json(
        changed=False, missing=missing, complaints=complaints, needs_sources=needs_sources
    )


if __name__ == "__main__":
    main()
