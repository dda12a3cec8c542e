"""Adds our classes to sglang's registries, then installs the hooks of `table.py`."""

from __future__ import annotations

from sglang.srt import platforms
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from glm_server.engine.cpu.platform import PortableCpu
from glm_server.engine.hooks import arguments, notices, rendezvous, table
from glm_server.engine.http import parsers
from glm_server.engine.model.attention import ATTENTION_BACKEND, SparseMlaBackend


def register_all(*, patched: bool) -> None:
    """Without the patches, sglang can still serve other models, and `arguments.py` refuses ours."""
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    if patched:
        choices.OWN_DSA_BACKENDS.add(ATTENTION_BACKEND)
    register_attention_backend(ATTENTION_BACKEND)(SparseMlaBackend)
    register_resolution_hook("handle_missing_default_values")(arguments.choose_defaults)
    register_resolution_hook("handle_other_validations")(arguments.refuse_unsupported)
    rendezvous.register()
    parsers.register()
    notices.report_warnings()
    if isinstance(platforms.current_platform, PortableCpu):
        table.install(table.Where.CPU)
    table.install(table.Where.EVERY_PROCESS)
