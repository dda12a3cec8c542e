"""The engine sees only ids that it made. It aborts by prefix, so a client's could hit another's."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

from glm_server.api.exchange import Exchange, current
from glm_server.api.relay import open_exchanges


def replace_ids(request: Any, exchange: Exchange) -> None:
    """Its replies still carry the ids that the client chose."""
    chosen = [request.rid] if request.is_single else request.rid
    own = {uuid.uuid4().hex: rid for rid in chosen}
    request.rid = next(iter(own)) if request.is_single else list(own)
    exchange.client_ids |= own


def restore_ids(output: Any, exchange: Exchange) -> None:
    for reply in output if isinstance(output, list) else [output]:
        facts = reply["meta_info"]
        facts["id"] = exchange.client_ids.get(facts["id"], facts["id"])


def abort(
    original: Callable[..., None], manager: Any, rid: str = "", abort_all: bool = False
) -> None:
    """An admin's /abort_request may name a request as its client did."""
    original(manager, rid, abort_all)
    if current.get() is None:
        for exchange in open_exchanges():
            for own, chosen in exchange.client_ids.items():
                if chosen == rid:
                    original(manager, own)
