"""A plan as JSON, and that JSON as text."""

from __future__ import annotations

import itertools
from typing import Any

from glm_server.cli import plan_choices
from glm_server.planning.budget import Budget
from glm_server.planning.foreign_cache import ForeignCache
from glm_server.planning.geometry import PAGE
from glm_server.planning.plan import Plan
from glm_server.planning.remedies import remedies_for, shortfall_of
from glm_server.planning.sizes import format_bytes

Facts = dict[str, Any]
_BAR_WIDTH = 60
_PARTS = {
    "weight_bytes": ("#", "weights"),
    "expert_slot_bytes": ("e", "expert slots"),
    "mla_cache_bytes": ("=", "MLA cache"),
    "index_cache_bytes": ("i", "index cache"),
    "workspace_bytes": ("w", "workspace"),
    "reserve_bytes": ("r", "reserve"),
}


def facts_of(plan: Plan) -> Facts:
    """With a pipeline, the figures per GPU are the largest of any stage."""
    workload, tokens = plan.workload, plan.max_tokens if plan.fits else plan.wanted_tokens
    return {
        "fits": plan.fits,
        "tp": plan.tp,
        "pp": plan.pp,
        "cache_shards": plan.shards,
        "flags": plan.flags,
        "weight_bytes_per_gpu": max(stage.resident_bytes for stage in plan.stages),
        "expert_ram_bytes": plan.expert_ram_bytes,
        "expert_ram_layers": len(plan.offload.sizes),
        "expert_slots": plan.offload.slots if plan.offload.sizes else 0,
        "kv_bytes_per_token": max(stage.cache_bytes_per_token for stage in plan.stages),
        "max_tokens": plan.max_tokens,
        "context": plan.context,
        "longest_context": plan.longest_context,
        "conversations": plan.conversations,
        "shortfall_bytes": plan.shortfall,
        "shortfall": None if plan.fits else shortfall_of(plan),
        "remedies": [] if plan.fits else remedies_for(plan),
        "stages": [_stage_facts(stage, tokens) for stage in plan.stages],
        "inputs": {
            "model": plan.model.files[0],
            "device": workload.device,
            "memory_bytes": list(plan.cards),
            "dtype": workload.dtype,
            "kv_cache_dtype": workload.kv_cache_dtype,
            "mtp": workload.mtp,
            "expert_ram_bytes": workload.expert_ram,
            "index_sharing": str(plan.model.sharing),
            "chunked_prefill_size": workload.prefill_chunk,
            "max_running_requests": workload.requests,
        },
    }


def _stage_facts(stage: Budget, tokens: int) -> Facts:
    return {
        "layers": [stage.layers[0], stage.layers[-1]],
        "memory_bytes": stage.memory,
        "weight_bytes": stage.resident_bytes,
        "expert_slot_bytes": stage.offload.card_bytes,
        "repeated_weight_bytes": stage.weights.repeated,
        "mla_cache_bytes": (tokens + PAGE) * stage.latent_bytes_per_token,
        "index_cache_bytes": (tokens + PAGE) * stage.index_bytes_per_token,
        "workspace_bytes": stage.workspace,
        "reserve_bytes": stage.reserve,
    }


def text_of(facts: Facts) -> str:
    inputs, split = facts["inputs"], facts["flags"]
    if facts["fits"]:
        lines = [
            f"It fits, with {split}. All requests share a cache of {facts['max_tokens']:,} tokens.",
            f"The longest context is {facts['longest_context']:,} tokens. "
            f"Conversations of {facts['context']:,} at once: {facts['conversations']:,}.",
        ]
    else:
        lines = [f"It does not fit. With {split} it is {facts['shortfall']}. What would fit:"]
        lines += [f"  - {remedy}" for remedy in facts["remedies"]]
    if layers := facts["expert_ram_layers"]:
        lines.append(
            f"Experts of {layers} layers take {format_bytes(facts['expert_ram_bytes'])} of RAM, "
            f"and each of those layers has {facts['expert_slots']} slots."
        )
    elif facts["inputs"]["expert_ram_bytes"]:
        lines.append("No layer's experts fit in --expert-ram, so all stay on the cards.")
    if tokens := facts["ram_cache_tokens"]:
        lines.append(f"The cache in RAM holds {tokens:,} tokens.")
    if len(facts["alternatives"]) > 1:
        lines += ["", *plan_choices.lines_of(facts)]
    for stage in facts["stages"]:
        lines += ["", *_stage_lines(stage)]
    groups = itertools.groupby(inputs["memory_bytes"])
    cards = " + ".join(f"{len(list(same))} x {format_bytes(size)}" for size, same in groups)
    idle = len(inputs["memory_bytes"]) - facts["tp"] * facts["pp"]
    note = " of RAM; give --gpus to plan for cards" if inputs["device"] == "cpu" else ""
    shown = {
        "memory": cards + note + (f" ({idle} left idle)" if idle else ""),
        "cache per token": f"{facts['kv_bytes_per_token']:,} bytes on each card",
    } | {key.replace("_", " "): value for key, value in inputs.items() if "_bytes" not in key}
    return "\n".join(
        [*lines, "", "Inputs", *(f"  {key:<22}{value}" for key, value in shown.items())]
    )


def _stage_lines(stage: Facts) -> list[str]:
    memory, used = stage["memory_bytes"], sum(stage[key] for key in _PARTS)
    scale = _BAR_WIDTH / max(memory, used)
    ends = [round(scale * end) for end in itertools.accumulate(stage[key] for key in _PARTS)]
    bar = ""
    for (symbol, _), end in zip(_PARTS.values(), ends, strict=True):
        bar = bar.ljust(end, symbol)
    edge, bar = round(scale * memory), bar.ljust(_BAR_WIDTH, ".")
    first, last = stage["layers"]
    lines = [
        f"Each card for layers {first} to {last}: {format_bytes(used)} of {format_bytes(memory)}",
        f"  [{bar[:edge]}]{bar[edge:]}",
        *(
            f"  {symbol} {label:<12}{format_bytes(stage[key]):>12}"
            for key, (symbol, label) in _PARTS.items()
            if stage[key]
        ),
    ]
    if repeated := stage["repeated_weight_bytes"]:
        lines[2] += f", of which every card repeats {format_bytes(repeated)}"
    return lines


def quant_table(rows: list[Facts]) -> str:
    width = max(len("Quant"), *(len(row["quant"]) for row in rows))
    lines = [f"{'Quant':<{width}}  {'GB':>7}  Verdict"]
    for row in rows:
        if row["fits"]:
            verdict = f"fits with {row['flags']}; {row['max_tokens']:,} tokens"
        else:
            verdict = row.get("refusal") or row["shortfall"]
        lines.append(f"{row['quant']:<{width}}  {row['file_bytes'] / 1e9:>7,.1f}  {verdict}")
    return "\n".join(lines)


def foreign_facts(cache: ForeignCache, tensor_bytes: int) -> Facts:
    return {
        "fits": False,
        "servable": False,
        "architecture": cache.architecture,
        "tensor_bytes": tensor_bytes,
        "context": cache.context,
        "kv_bytes_per_token": cache.bytes_per_token,
        "kv_bytes": cache.bytes_per_token * cache.context,
        "kv_bytes_is_upper_bound": cache.is_upper_bound,
    }


def foreign_text(facts: Facts) -> str:
    bound = " (an upper bound)" if facts["kv_bytes_is_upper_bound"] else ""
    return (
        f"glm-server cannot serve the architecture {facts['architecture']}; llama.cpp may.\n"
        f"Weights: {format_bytes(facts['tensor_bytes'])}\n"
        f"An f16 cache of {facts['context']:,} tokens: {format_bytes(facts['kv_bytes'])}, "
        f"{facts['kv_bytes']:,} bytes{bound}"
    )
