"""Every place where the overlay enters sglang."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sglang.srt import platforms
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers.utils import is_health_check_generate_req
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from glm_server.engine import (
    arguments,
    cpu_speculation,
    cpu_transfers,
    gguf_files,
    loader,
    rendezvous,
    speculation,
)
from glm_server.engine.attention import SparseMlaBackend
from glm_server.engine.cpu_platform import PortableCpu
from glm_server.engine.indexer import Indexer
from glm_server.settings import ATTENTION_BACKEND


def _report_prefill(
    stock: Callable[..., None], reporter: Any, batch: Any, *args: Any, **options: Any
) -> None:
    """An idle server is probed all day, and that belongs in neither the log nor the metrics."""
    if batch is None or not all(map(is_health_check_generate_req, batch.reqs)):
        stock(reporter, batch, *args, **options)


_HF = "sglang.srt.utils.hf_transformers"
_REPORTER = "sglang.srt.managers.scheduler_components.metrics_reporter.SchedulerMetricsReporter"
_WRAPPERS: dict[str, Callable[..., Any]] = {
    f"{_HF}.config.get_config": gguf_files.get_config,
    f"{_HF}.tokenizer.get_tokenizer": gguf_files.get_tokenizer,
    f"{_HF}.common.get_generation_config": gguf_files.get_generation_config,
    "sglang.srt.model_loader.loader.GGUFModelLoader.load_model": loader.load_model,
    f"{_REPORTER}.report_prefill_stats": _report_prefill,
}


def register_all(*, patched: bool) -> None:
    """Unpatched, sglang still serves other models, and argument resolution refuses ours."""
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    if patched:
        choices.DSA_INDEXERS[ATTENTION_BACKEND] = Indexer
    register_attention_backend(ATTENTION_BACKEND)(SparseMlaBackend)
    # Without a handler, prefill is silently dense.
    AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: AttnForwardMethod.MLA)
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(ATTENTION_BACKEND)
    register_resolution_hook("handle_missing_default_values")(arguments.choose_defaults)
    register_resolution_hook("handle_other_validations")(arguments.refuse_unsupported)
    rendezvous.register()
    wrap(_WRAPPERS | speculation.WRAPPERS)
    if isinstance(platforms.current_platform, PortableCpu):
        cpu_speculation.install()
        cpu_transfers.install()
    speculation.survive_dead_ends()


def wrap(wrappers: dict[str, Callable[..., Any]]) -> None:
    """Each wrapper is called with the original function, then with its arguments."""
    for target, wrapper in wrappers.items():
        HookRegistry.register(target, wrapper, HookType.AROUND)
    HookRegistry.apply_hooks()
    if failed := sorted(set(wrappers) - HookRegistry._patched):
        raise RuntimeError(f"sglang could not hook {', '.join(failed)}")
