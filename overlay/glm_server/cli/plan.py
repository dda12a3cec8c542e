"""`glm-server plan`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.checkpoint.gguf.split_files import GgufSet
from glm_server.checkpoint.local import foreign_architecture, servable
from glm_server.checkpoint.metadata import Metadata
from glm_server.checkpoint.model import Checkpoint
from glm_server.cli import options, plan_choices, plan_report
from glm_server.hub.source import Remote, locate
from glm_server.machine.gpus import usable_bytes_of
from glm_server.planning.foreign_cache import foreign_cache
from glm_server.planning.plan import Plan, make_plan
from glm_server.planning.sizes import parse_cards
from glm_server.serving.address import Address
from glm_server.serving.launch import Launch
from glm_server.serving.memory_check import Machine
from glm_server.serving.settings import Settings


@options.with_settings(
    *("tp", "pp", "context", "kv_cache_dtype", "mtp", "device", "dtype", "kernels"),
    *("index_sharing", "chunked_prefill_size", "max_running_requests"),
    *("conversations", "cache_shards", "ram_cache", "expert_ram", "expert_slots"),
)
def plan(
    model: options.Model,
    gpus: Annotated[
        str | None, typer.Option(help="Such as 8x96GiB or 96,96,48. Default: this machine's.")
    ] = None,
    *,
    settings: Settings,
    as_json: options.AsJson = False,
) -> None:
    """Say whether MODEL fits, and how to split it. Exits with 1 if it does not.

    With owner/repo alone, it plans each quant of that repository.
    """
    cards = None if gpus is None else list(map(usable_bytes_of, parse_cards(gpus)))
    machine = Machine(()) if cards else Machine.detect(settings.device)
    workload = settings.workload(on_cpu=not (cards or machine.gpus))

    def planned(checked: Checkpoint) -> Plan:
        if cards:
            return make_plan(checked, cards, workload)
        return machine.plan(checked, workload, only_free=False)

    source = locate(model)
    facts: Any
    if (
        isinstance(source, Remote)
        and not source.wanted_quant
        and len(source.repository.quants()) > 1
    ):
        facts = _every_quant(source, planned, settings.index_sharing)
        text, fits = plan_report.quant_table(facts), any(row["fits"] for row in facts)
    elif isinstance(headers := source.read_headers(), GgufSet) and foreign_architecture(headers):
        cache = foreign_cache(Metadata(headers.files[0], headers.metadata), workload.context)
        facts = plan_report.foreign_facts(cache, sum(t.bytes for t in headers.tensors.values()))
        text, fits = plan_report.foreign_text(facts), False
    else:
        chosen = planned(servable(headers, settings.index_sharing))
        launch = Launch(chosen, Address.resolve(settings.host, settings.port), settings)
        facts = plan_report.facts_of(chosen) | plan_choices.facts_of(chosen)
        facts["ram_cache_tokens"] = launch.ram_cache_tokens if chosen.fits else 0
        text, fits = plan_report.text_of(facts), facts["fits"]
    print(json.dumps(facts, indent=2) if as_json else text)
    raise typer.Exit(0 if fits else 1)


def _every_quant(
    source: Remote, planned: Callable[[Checkpoint], Plan], index_sharing: str
) -> list[dict[str, Any]]:
    repository, rows = source.repository, []
    for quant, paths in repository.quants().items():
        size = sum(repository.files[path].size for path in paths if path in repository.files)
        try:
            facts = plan_report.facts_of(
                planned(servable(repository.read_headers(quant), index_sharing))
            )
        except TransientRefusal:
            raise
        except Refusal as refusal:
            facts = {"fits": False, "refusal": f"{refusal.cause}; {refusal.remedy}"}
        rows.append({"quant": quant, "file_bytes": size} | facts)
    return sorted(rows, key=lambda row: row["file_bytes"])
