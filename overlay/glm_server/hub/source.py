"""MODEL as typed: a local path, a pulled model, or one that is still on the Hub."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from glm_server.checkpoint.gguf.split_files import is_gguf_name
from glm_server.checkpoint.local import Headers, read_local
from glm_server.hub.names import HubName, holds, hub_name, label_of
from glm_server.hub.store import find_record, records

if TYPE_CHECKING:
    from glm_server.hub.repository import Repository


@dataclass(frozen=True)
class Local:
    path: Path

    def read_headers(self) -> Headers:
        return read_local(self.path)


@dataclass(frozen=True)
class Remote:
    repository: Repository
    wanted_quant: str | None

    @property
    def quant(self) -> str:
        return self.repository.choose(self.wanted_quant)

    def read_headers(self) -> Headers:
        return self.repository.read_headers(self.quant)


def locate(model: str) -> Local | Remote:
    """A pulled model needs no network, and stays at its revision unless another is named."""
    name = hub_name(model)
    if name is None:
        return Local(Path(model).expanduser() if model.startswith("~/") else Path(model))
    if name.path:
        name = replace(name, quant=_quant_at(name, name.path))
    record = find_record(name)
    if record is None and name.quant is None:
        remote = _remote(name)
        quants = list(remote.repository.quants())
        record = find_record(replace(name, quant=quants[0])) if len(quants) == 1 else None
        if record is None:
            return remote
    if record is None or name.revision not in (None, record.revision):
        return _remote(name)
    if record.is_complete:
        return Local(record.model_path)
    return _remote(replace(name, revision=record.revision))


def _quant_at(name: HubName, path: str) -> str:
    is_file = is_gguf_name(path)
    stored = [it.quant for it in records(name.repo) if holds(it.files, path)]
    # A folder may hold more quants than were pulled, unless it is named after one.
    if len(stored) == 1 and (is_file or label_of(path).lower() == stored[0].lower()):
        return stored[0]
    return _remote(name).repository.quant_at(path)


def _remote(name: HubName) -> Remote:
    # huggingface_hub takes a third of a second to import, and a local model does not need it.
    from glm_server.hub.repository import Repository

    return Remote(Repository.open(name), name.quant)
