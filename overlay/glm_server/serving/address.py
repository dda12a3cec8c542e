"""Where the server listens."""

from __future__ import annotations

import errno
import ipaddress
import socket
from dataclasses import dataclass

from glm_server.base.errors import Refusal
from glm_server.machine.service import STOP_THE_SERVICE, service_is_running_elsewhere


@dataclass(frozen=True)
class Address:
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def resolve(cls, host: str, port: int) -> Address:
        if not 1 <= port <= 65535:
            raise Refusal(f"--port {port}", "not a port", "give a number from 1 to 65535")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            remedy = "give 127.0.0.1, 0.0.0.0, or an address of this machine"
            raise Refusal(f"--host {host}", "not an address or a known name", remedy) from None
        ipv4_first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return cls(ipaddress.ip_address(ipv4_first[4][0]), port)

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.ip.version == 6 else f"{self.ip}:{self.port}"

    def local_url(self, scheme: str) -> str:
        """How to reach it from this machine."""
        loopback = ipaddress.ip_address("::1" if self.ip.version == 6 else "127.0.0.1")
        return f"{scheme}://{Address(loopback, self.port) if self.ip.is_unspecified else self}"

    def check_free(self) -> None:
        try:
            with socket.socket(
                socket.AF_INET6 if self.ip.version == 6 else socket.AF_INET
            ) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((str(self.ip), self.port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                remedy = f"stop what holds it (`ss -ltnp 'sport = {self.port}'`), or give --port"
                remedy = STOP_THE_SERVICE if service_is_running_elsewhere() else remedy
                raise Refusal(self, "the port is in use", remedy) from None
            cause = f"cannot listen there: {error.strerror}"
            raise Refusal(self, cause, "give another --host or --port") from None
