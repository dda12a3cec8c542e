"""Finds what is wrong with the inventory's keys and certificate. No fault shows a key."""

from __future__ import annotations

import runpy
import ssl
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The controller has this checkout, but not the package's requirements.
_PACKAGE = Path(__file__).resolve().parents[3] / "overlay/glm_server"
_rules = SimpleNamespace(**runpy.run_path(str(_PACKAGE / "api/key_rules.py")))

_OWN_KEYS = ("glm_server_api_key", "glm_server_admin_key", "glm_server_metrics_key")


def secret_faults(variables: Mapping[str, Any]) -> list[str]:
    files = (str(variables[f"glm_server_tls_{part}"]) for part in ("cert", "key"))
    return [*_keys(variables), *_certificate(*files)]


def _keys(variables: Mapping[str, Any]) -> Iterator[str]:
    keys = {name: variables[name] for name in _OWN_KEYS if variables[name] != ""}
    for number, (name, key) in enumerate(variables["glm_server_keys"].items(), 1):
        if _rules.NAME.fullmatch(str(name)):
            keys[f"glm_server_keys.{name}"] = key
        else:
            yield f"glm_server_keys: name {number} must be up to 31 letters, digits or . @ _ -"
    holders: dict[str, str] = {}
    for name, key in keys.items():
        is_one_word = str(key) != "#" and _rules.SECRET.fullmatch(str(key))
        if type(key) in (bool, type(None)) or not is_one_word:
            yield f"{name} must be one word of ASCII characters."
        elif name != _OWN_KEYS[0] and str(key).startswith("#"):
            yield f"{name} must not start with #, which begins a comment in the key file."
        elif name != _OWN_KEYS[0] and _is_mistaken(name.partition(".")[2], str(key)):
            yield f"{name} looks like a name, not a key. Make one with `openssl rand -hex 24`."
        elif (first := holders.setdefault(str(key), name)) != name:
            yield f"{name} is the same as {first}. Give each a key of its own."


def _is_mistaken(name: str, key: str) -> bool:
    """What the server would refuse, and a key that is its own name."""
    return key == name or _rules.is_a_role(key) or _rules.looks_swapped(name, key)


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
