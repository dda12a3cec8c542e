"""Puts the commit into a wheel or an sdist, for `glm-server --version`."""

from __future__ import annotations

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitStamp(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "overlay/glm_server")
        commit = runpy.run_path(str(package / "base/installation.py"))["commit"]()
        if commit and version != "editable" and not (package / "COMMIT").exists():
            self._folder = tempfile.TemporaryDirectory()
            (stamp := Path(self._folder.name, "COMMIT")).write_text(commit)
            above = "overlay/" if self.target_name == "sdist" else ""
            build_data["force_include"][str(stamp)] = f"{above}glm_server/COMMIT"
