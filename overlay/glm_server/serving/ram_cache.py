"""Sizes the RAM cache (sglang's hierarchical cache), which keeps prefixes evicted from GPUs."""

from __future__ import annotations

from glm_server.base.errors import Refusal
from glm_server.planning.plan import Plan
from glm_server.planning.sizes import format_bytes


def ram_cache_bytes_per_token(plan: Plan) -> int:
    """The bytes that one token takes on each host. Every rank keeps a copy of its card's part."""
    ranks = [stage.cache_bytes_per_token for stage in plan.stages for _ in range(plan.tp)]
    return max(ranks) * len(ranks) // plan.workload.hosts


def ram_cache_tokens(plan: Plan, pool_tokens: int, size: int) -> int:
    """The tokens that `size` bytes on each host hold."""
    per_token = ram_cache_bytes_per_token(plan)
    if size // per_token <= pool_tokens:
        cause = f"holds {size // per_token:,} tokens, and must repeat the GPUs' {pool_tokens:,}"
        remedy = f"give more than {format_bytes(pool_tokens * per_token)}"
        remedy += f", or keep --context times --max-running-requests under {size // per_token:,}"
        raise Refusal(f"--ram-cache {format_bytes(size)}", cause, remedy)
    return size // per_token


def ram_cache_flags(times_the_pool: float) -> list[str]:
    return ["--enable-hierarchical-cache", f"--hicache-ratio={times_the_pool:.4f}"]
