"""A torch rendezvous on the cluster's address only. torch's tcp:// listens on every interface."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

from torch.distributed import TCPStore, default_pg_timeout, register_rendezvous_handler

from glm_server.serving.cluster import RENDEZVOUS_SCHEME


def register() -> None:
    register_rendezvous_handler(RENDEZVOUS_SCHEME, _meet)


def _meet(url: str, timeout: timedelta = default_pg_timeout) -> Iterator[tuple[TCPStore, int, int]]:
    parts = urlparse(url)
    query, address = dict(parse_qsl(parts.query)), (str(parts.hostname), parts.port or 0)
    rank, ranks = int(query["rank"]), int(query["world_size"])
    listener = None if rank else socket.create_server(address).detach()
    yield TCPStore(*address, ranks, rank == 0, timeout, master_listen_fd=listener), rank, ranks
