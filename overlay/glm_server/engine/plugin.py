"""The two entry points that sglang calls, in each of its processes."""

from __future__ import annotations

import sys
import traceback

from glm_server.base.errors import exit_on_refusal
from glm_server.base.installation import how_to_repair
from glm_server.patching.apply import missing_patches


def register() -> None:
    # sglang logs a plugin's Exception and carries on without it; it lets SystemExit through.
    try:
        with exit_on_refusal():
            patched = not missing_patches()
        from glm_server.engine.hooks.registries import register_all

        register_all(patched=patched)
    except Exception:
        traceback.print_exc()
        sys.exit(f"glm-server: the sglang plugin failed\n  fix: {how_to_repair()}")


def cpu_platform() -> str | None:
    import torch

    return None if torch.cuda.is_available() else "glm_server.engine.cpu.platform.PortableCpu"
