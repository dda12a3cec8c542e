"""A plan's alternatives as JSON, and as a table."""

from __future__ import annotations

from typing import Any

from glm_server.planning.alternatives import alternatives_to, bytes_read, collectives, reason_for
from glm_server.planning.plan import Plan

_HEADINGS = "TP", "PP", "Shards", "Cache", "Tokens", "Conversations", "GB read", "Collectives"


def facts_of(plan: Plan) -> dict[str, Any]:
    rows = [
        {
            "chosen": other is plan,
            "tp": other.tp,
            "pp": other.pp,
            "cache_shards": other.shards,
            "kv_cache_dtype": other.workload.kv_cache_dtype,
            "max_tokens": other.max_tokens,
            "conversations": other.context_tokens // plan.context,
            "bytes_read_per_token": bytes_read(other, plan.context),
            "collectives_per_token": collectives(other),
        }
        for other in alternatives_to(plan)
    ]
    return {"alternatives": rows, "reason": reason_for(plan)}


def lines_of(facts: dict[str, Any]) -> list[str]:
    exact = "fp32" if facts["inputs"]["dtype"] == "float32" else "bf16"
    table = [(" ", *_HEADINGS)] + [
        (
            "*" if row["chosen"] else " ",
            *(str(row[key]) for key in ("tp", "pp", "cache_shards")),
            exact if row["kv_cache_dtype"] == "auto" else "fp8",
            *(f"{row[key]:,}" for key in ("max_tokens", "conversations")),
            f"{row['bytes_read_per_token'] / 1e9:.1f}",
            str(row["collectives_per_token"]),
        )
        for row in facts["alternatives"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ("  ".join(map(str.rjust, row, widths)) for row in table)
    return [
        *rows,
        "The last two columns are computed, for each token of one stream.",
        f"* {facts['reason']}",
    ]
