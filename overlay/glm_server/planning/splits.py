"""Which splits a model allows."""

from __future__ import annotations

from dataclasses import replace

from glm_server.base.errors import Refusal
from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.budget import Workload
from glm_server.planning.partition import MOST_UNEVEN_RANKS, heads_of_rank


def why_not_split(model: Checkpoint, tp: int) -> str | None:
    config = model.config
    heads = config.num_attention_heads
    if heads % tp and tp > MOST_UNEVEN_RANKS:
        return f"{heads} attention heads do not divide by {tp}"
    if tp > config.n_routed_experts:
        return f"sglang needs no more ranks than the {config.n_routed_experts} experts"
    for name, tensor in model.tensors.items():
        if name in model.skipped or not name.endswith(".weight"):
            continue
        if ".attn_output" in name and not heads_of_rank(
            model, name.partition("attn")[0], tp, tp - 1
        ):
            return f"its {heads} attention heads do not make {tp} runs of whole quantized blocks"
        columns, quant = tensor.shape[-1], tensor.type
        if tp > MOST_UNEVEN_RANKS and ".ffn_down" in name and columns % (tp * quant.block_weights):
            return f"the {columns} columns of {name} are not {tp} runs of whole {quant.name} blocks"
    return None


def possible_splits(model: Checkpoint) -> list[int]:
    sizes = range(1, model.config.num_attention_heads + 1)
    return [tp for tp in sizes if why_not_split(model, tp) is None]


def check_split(model: Checkpoint, tp: int) -> None:
    if reason := why_not_split(model, tp):
        sizes = ", ".join(map(str, possible_splits(model)))
        raise Refusal(model.files[0], f"--tp {tp} cannot split it: {reason}", f"use --tp {sizes}")


def check_drafting(model: Checkpoint, tp: int, pp: int) -> None:
    if pp > 1:
        raise Refusal(
            "--mtp", "sglang cannot draft across pipeline stages", "leave out --mtp or --pp"
        )
    if model.nextn_fault:
        raise model.nextn_fault
    check_split(replace(model, skipped={}), tp)


def check_offload(model: Checkpoint, workload: Workload) -> None:
    slots, experts = workload.expert_slots or 0, model.config.n_routed_experts
    if slots and not workload.expert_ram:
        raise Refusal("--expert-slots", "is for experts in RAM", "give --expert-ram too")
    if slots > experts:
        cause = f"a layer has only {experts} experts"
        raise Refusal(f"--expert-slots {slots}", cause, f"give at most {experts}")
    if workload.expert_ram and ((workload.pp or 1) > 1 or workload.hosts > 1):
        cause = "works on one host, with tensor parallelism alone"
        raise Refusal("--expert-ram", cause, "leave out --pp and --hosts")


def shard_counts(tp: int, wanted: int | None) -> list[int]:
    """The numbers of cache shards to try at `tp`, fewest first."""
    return [n for n in range(1, tp + 1) if tp % n == 0 and wanted in (None, n)]


def spreads_evenly(tp: int, pp: int, hosts: int) -> bool:
    """sglang gives each host whole stages, or an equal share of one."""
    return pp % hosts == 0 or (hosts % pp == 0 and tp % (hosts // pp) == 0)
