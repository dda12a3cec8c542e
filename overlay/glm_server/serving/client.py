"""A small HTTP client for talking to a running server."""

from __future__ import annotations

import http.client
import json
import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glm_server.api.keys import KEY_VARIABLE
from glm_server.base.errors import Refusal


class RequestFailed(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    @classmethod
    def at(cls, url: str, key: str | None, tls: ssl.SSLContext | None = None) -> Client:
        """`url` as typed: with or without its scheme, or the /v1 that clients are given."""
        url = url.strip().rstrip("/").removesuffix("/v1")
        return cls(url if url.startswith(("http://", "https://")) else f"http://{url}", key, tls)

    def request(self, path: str, body: object = None, *, timeout: float) -> Any:
        """GET, or POST when there is a body. Returns the reply's JSON, if it has any."""
        headers = {"Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        )
        try:
            with direct.open(request, timeout=timeout) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            detail = error.read(300).decode(errors="replace")
            raise RequestFailed(f"HTTP {error.code} {detail}".strip(), error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestFailed(str(getattr(error, "reason", error))) from None

    def answers(self, path: str, body: object = None, *, timeout: float) -> bool:
        try:
            self.request(path, body, timeout=timeout)
        except RequestFailed:
            return False
        return True


def trust(certificate: Path | None, *, insecure: bool = False) -> ssl.SSLContext:
    """A TLS context that trusts the system's authorities, and `certificate`."""
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif certificate:
        try:
            context.load_verify_locations(certificate)
        except OSError as error:
            remedy = "give the server's certificate, or its authority's, as PEM text"
            raise Refusal(certificate, f"is no certificate: {error.strerror}", remedy) from None
    return context


def served_model(client: Client) -> tuple[str, int]:
    """The served model's name and context length."""
    try:
        model = client.request("/v1/models", timeout=30)["data"][0]
        return str(model["id"]), int(model["max_model_len"])
    except (RequestFailed, LookupError, TypeError) as error:
        if getattr(error, "status", None) == 401:
            remedy = f"give --api-key-file, or set {KEY_VARIABLE}"
            raise Refusal(client.url, "it needs another API key", remedy) from None
        remedy = "check the URL, whether it is http or https, and that the server is ready"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "use a name that its certificate has, and give --cacert if you signed it"
        raise Refusal(client.url, f"no glm-server answers there: {error}", remedy) from None
