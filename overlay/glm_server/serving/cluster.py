"""The hosts of one server: how they meet, agree on a plan, and notice each other's end."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import json
import re
import select
import socket
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.base.status import notify_systemd, say
from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.budget import Workload
from glm_server.serving.settings import Settings

RENDEZVOUS_SCHEME = "glm-server"
_ALIKE = "run the same release on every host, with the same model and arguments"


class HostLeft(Exception):
    pass


@dataclass
class Link:
    """Lines of JSON, between the first host and one other."""

    address: str
    connection: socket.socket
    _received: bytes = field(default=b"", repr=False)

    def __post_init__(self) -> None:
        self.connection.settimeout(10)
        # A host that loses power closes nothing; this notices within a minute.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            self.connection.setsockopt(socket.IPPROTO_TCP, option, 10)
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 50_000)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` reports it
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, wait: float = 0) -> Any:
        """The next message, or None if none comes in time."""
        try:
            while b"\n" not in self._received:
                if not select.select([self.connection], [], [], wait)[0]:
                    return None
                if not (data := self.connection.recv(65536)):
                    raise HostLeft(self.address)
                self._received += data
            line, _, self._received = self._received.partition(b"\n")
            return json.loads(line)
        except (OSError, ValueError):
            self.connection.close()
            raise HostLeft(self.address) from None


@dataclass(frozen=True)
class Cluster:
    addresses: tuple[str, ...] = ("127.0.0.1",)
    rank: int = 0
    interface: str = "lo"
    port: int = Settings.cluster_port  # where the supervisors meet; the workers meet on the next

    @classmethod
    def named(cls, hosts: str | None, interface: str | None, port: int) -> Cluster:
        if hosts is None and interface is None:
            return cls()
        if hosts is None or interface is None:
            remedy = "give both, such as --hosts 10.0.0.1,10.0.0.2 --cluster-interface eth1"
            raise Refusal("--hosts and --cluster-interface", "one is missing", remedy)
        addresses = tuple(re.split(r"[\s,;]+", hosts.strip(" ,")))
        remedy = "list each host's IPv4 address on the cluster's network once"
        try:
            if len(set(map(ipaddress.IPv4Address, addresses))) != max(len(addresses), 2):
                raise ValueError("it takes two or more different addresses")
        except ValueError as error:
            raise Refusal(f"--hosts {hosts}", str(error), remedy) from None
        own = _address_of(interface)
        if own not in addresses:
            raise Refusal(f"--hosts {hosts}", f"lacks {own}, which {interface} has", remedy)
        return cls(addresses, addresses.index(own), interface, port)

    @property
    def size(self) -> int:
        return len(self.addresses)

    @property
    def own_address(self) -> str:
        return self.addresses[self.rank]

    def meet(
        self, setup: dict[str, Any], memory: Any, seconds: float
    ) -> tuple[list[Any], list[Link]]:
        """Returns every host's `memory`, and the open links. All must bring the same `setup`."""
        if self.size == 1:
            return [memory], []
        own = {"setup": setup | {"--hosts": ",".join(self.addresses)}, "memory": memory}
        deadline = time.monotonic() + seconds
        members, links = (self._join if self.rank else self._gather)(own, deadline)
        first = members[0]["setup"]
        for address, member in zip(self.addresses, members, strict=True):
            for name, value in member["setup"].items():
                if value != first.get(name):
                    cause = f"its {name} is {value}; on the first host it is {first.get(name)}"
                    # Transient, because hosts differ for a while during a rolling upgrade.
                    raise TransientRefusal(f"the host {address}", cause, _ALIKE)
        return [member["memory"] for member in members], links

    def _gather(self, own: Any, deadline: float) -> tuple[list[Any], list[Link]]:
        try:
            listener = socket.create_server((self.own_address, self.port))
        except OSError as error:
            cause = f"cannot listen there: {error.strerror}"
            raise Refusal(f"{self.own_address}:{self.port}", cause, "give --cluster-port") from None
        others = self.addresses[1:]
        met: dict[str, tuple[Any, Link]] = {}
        with listener:
            for _ in self._waiting(others, deadline):
                for address, (_, link) in list(met.items()):
                    try:
                        link.receive()
                    except HostLeft:
                        del met[address]
                if len(met) == len(others):
                    break
                if select.select([listener], [], [], 1)[0]:
                    connection, (address, _) = listener.accept()
                    link = Link(address, connection)
                    with contextlib.suppress(HostLeft):
                        if address in others and isinstance(member := link.receive(10), dict):
                            met[address] = member, link
                            continue
                    connection.close()
        members, links = [own, *(met[a][0] for a in others)], [met[a][1] for a in others]
        for link in links:
            link.send(members)
        return members, links

    def _join(self, own: Any, deadline: float) -> tuple[list[Any], list[Link]]:
        first, link = self.addresses[0], None
        for _ in self._waiting((first,), deadline):
            try:
                if link is None:
                    source = (self.own_address, 0)
                    link = Link(first, socket.create_connection((first, self.port), 5, source))
                    link.send(own)
                if members := link.receive(1):
                    return members, [link]
            except (OSError, HostLeft):
                link = None
                time.sleep(1)
        raise AssertionError("the wait ends by a refusal")

    def _waiting(self, awaited: tuple[str, ...], deadline: float) -> Iterator[None]:
        say(status := f"Waiting for {', '.join(awaited)}")
        while time.monotonic() < deadline:
            notify_systemd(STATUS=status, EXTEND_TIMEOUT_USEC=60_000_000)
            yield
        remedy = f"start every host, and let them reach {self.addresses[0]}:{self.port}"
        raise TransientRefusal(status, "not all came within --start-timeout", remedy)


def setup_of(model: Checkpoint, workload: Workload, **choices: object) -> dict[str, str]:
    """What must be the same on every host."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    release = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    stored = sum(tensor.bytes for tensor in model.tensors.values())
    facts = {"release": release, "model": f"{len(model.tensors)} tensors of {stored} bytes"}
    setup = facts | asdict(model.config) | asdict(workload) | choices
    return {name: str(value) for name, value in setup.items()}


def _address_of(interface: str) -> str:
    """The interface's first IPv4 address, which is the one that gloo and NCCL use."""
    known = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    subject = f"--cluster-interface {interface}"
    if interface not in known:
        raise Refusal(subject, "this host has no such interface", f"use one of {', '.join(known)}")
    if not known[interface]:
        raise TransientRefusal(subject, "has no IPv4 address", "give it one, or wait for DHCP")
    return known[interface][0]
