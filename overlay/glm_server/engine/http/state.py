"""What the page shows of the engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from glm_server.engine.http.tokenizing import longest_prompt
from glm_server.serving.settings import engine_settings


async def describe(manager: Any) -> dict[str, Any]:
    from sglang.srt.entrypoints.http_server import get_global_state  # which a worker never needs

    arguments, settings, loads = manager.server_args, engine_settings(), await manager.get_loads()
    return {
        "model": manager.served_model_name,
        "file": Path(manager.model_path).name,
        "context": manager.context_len,
        "longest_prompt": longest_prompt(manager),
        "cache_tokens": get_global_state().scheduler_info["max_total_num_tokens"],
        "most_waiting": arguments.max_queued_requests,
        "tp": arguments.tp_size,
        "pp": arguments.pp_size,
        "cache_shards": settings.cache_shards or 1,
        "mtp": settings.mtp,
        "expert_slots": settings.expert_slots,
        "running": sum(load.num_running_reqs for load in loads),
        "waiting": sum(load.num_waiting_reqs for load in loads),
        "cache_use": max((load.token_usage for load in loads), default=0),
    }
