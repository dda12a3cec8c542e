"""Keeps other sites' pages from using a server that has no key, through a visitor's browser."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from glm_server.base.errors import Refusal


class OwnNames:
    def __init__(self, host: str, more: Iterable[str] = (), origins: Iterable[str] = ()) -> None:
        """Takes --host, --allowed-host and --cors-origin."""
        self._names = {"localhost", _name_in(host), _name_in(socket.gethostname())} - {""}
        for typed in more:
            if not (name := _name_in(typed)) or "*" in name or "," in name:
                remedy = "give one name, such as glm.example.org, and repeat the flag for more"
                raise Refusal(f"--allowed-host {typed}", "is not a host name", remedy)
            self._names.add(name)
        self._origins = {origin.rstrip("/") for origin in origins}

    def objection(self, headers: Headers) -> str | None:
        # A page can have its own name resolve to this machine, but cannot hide that name.
        if not self._is_own(headers.get("host", "localhost")):
            return (
                "A server with no key answers only to its own host names. "
                "Name others with --allowed-host."
            )
        origin = headers.get("origin", "")
        is_web_page = origin.startswith(("http:", "https:", "null"))
        if is_web_page and not (self._is_own(origin) or self._origins & {origin, "*"}):
            return "A server with no key refuses other sites' pages. Allow one with --cors-origin."
        return None

    def _is_own(self, address: str) -> bool:
        name = _name_in(address)
        try:
            return name in self._names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _name_in(address: str) -> str:
    """Of a name or a URL, with or without a port. Empty if it has none."""
    try:
        parts = urlsplit(address.strip() if "://" in address else f"//{address.strip()}")
    except ValueError:
        return ""
    return (parts.hostname or "").removesuffix(".")
