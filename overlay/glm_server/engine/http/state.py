"""What the page shows of the engine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from glm_server.serving.settings import handed_over


async def describe(manager: Any) -> dict[str, Any]:
    arguments, settings, loads = manager.server_args, handed_over(), await manager.get_loads()
    return {
        "model": manager.served_model_name,
        "file": Path(manager.model_path).name,
        "context": manager.context_len,
        "tp": arguments.tp_size,
        "pp": arguments.pp_size,
        "cache_shards": settings.cache_shards or 1,
        "mtp": settings.mtp,
        "expert_slots": settings.expert_slots,
        "running": sum(load.num_running_reqs for load in loads),
        "waiting": sum(load.num_waiting_reqs for load in loads),
        "cache_use": max((load.token_usage for load in loads), default=0),
    }
