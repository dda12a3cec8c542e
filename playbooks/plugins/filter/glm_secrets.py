"""Finds what is wrong with the inventory's keys and certificate. No fault shows a key."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_OWN_KEYS = ("glm_server_api_key", "glm_server_admin_key", "glm_server_metrics_key")


def secret_faults(variables: Mapping[str, Any]) -> list[str]:
    files = (str(variables[f"glm_server_tls_{part}"]) for part in ("cert", "key"))
    return [*_keys(variables), *_certificate(*files)]


def _keys(variables: Mapping[str, Any]) -> Iterator[str]:
    keys = {name: variables[name] for name in _OWN_KEYS if variables[name] != ""}
    for number, (name, key) in enumerate(variables["glm_server_keys"].items(), 1):
        if re.fullmatch(r"\w[\w.@-]{0,30}", str(name), re.ASCII):
            keys[f"glm_server_keys.{name}"] = key
        else:
            yield f"glm_server_keys: name {number} must be up to 31 letters, digits or . @ _ -"
    holders: dict[str, str] = {}
    for name, key in keys.items():
        if type(key) in (bool, type(None)) or not re.fullmatch(r"(?!#$)[!-~]{1,512}", str(key)):
            yield f"{name} must be one word of ASCII characters."
        elif name != _OWN_KEYS[0] and str(key).startswith("#"):
            yield f"{name} must not start with #, which begins a comment in the key file."
        elif name != _OWN_KEYS[0] and _is_mistaken(name.partition(".")[2], str(key)):
            yield f"{name} looks like a name, not a key. Make one with `openssl rand -hex 24`."
        elif (first := holders.setdefault(str(key), name)) != name:
            yield f"{name} is the same as {first}. Give each a key of its own."


def _is_mistaken(name: str, key: str) -> bool:
    """As the server would refuse it."""
    return key in ("admin", "metrics", name) or len(name) > max(len(key), 15)


def _certificate(certificate: str, key: str) -> Iterator[str]:
    if bool(certificate) != bool(key):
        yield "Set both glm_server_tls_cert and glm_server_tls_key, or neither."
    elif certificate:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(Path(certificate).expanduser(), Path(key).expanduser(), "")
        except OSError as error:
            yield (
                f"glm_server_tls_cert and glm_server_tls_key do not load: {error.strerror}. "
                "Give a PEM certificate and its unencrypted key, as paths on your own machine."
            )


class FilterModule:
    def filters(self) -> dict[str, Callable[..., list[str]]]:
        return {"glm_secret_faults": secret_faults}
