import socket

import pytest
from starlette.datastructures import Headers

from glm_server.api.own_names import OwnNames
from glm_server.base.errors import Refusal

NAMES = OwnNames(
    "127.0.0.1", ["GLM.example", "https://proxy.example:8443/"], ["https://chat.example/"]
)


@pytest.mark.parametrize(
    ("host", "origin", "remedy"),
    [
        *((host, "", None) for host in ("localhost:1", "LOCALHOST.", "127.0.0.2:1", "[::1]:1")),
        *((host, "", None) for host in ("glm.example", "proxy.example:443", socket.gethostname())),
        *((host, "", "--allowed-host") for host in ("other.example", "localhost.other.example")),
        *((host, "", "--allowed-host") for host in ("127.0.0.1.other.example", "[", "")),
        ("localhost", "http://localhost:3000", None),
        ("localhost", "https://chat.example", None),
        ("localhost", "vscode-webview://abc", None),
        ("localhost", "https://other.example", "--cors-origin"),
        ("localhost", "null", "--cors-origin"),
    ],
)
def test_whom_a_server_with_no_key_answers(host, origin, remedy):
    objection = NAMES.objection(Headers({"host": host} | ({"origin": origin} if origin else {})))
    assert remedy in objection if remedy else objection is None


@pytest.mark.parametrize("typed", ["", "*", "a.example,b.example"])
def test_what_is_no_name_is_refused(typed):
    with pytest.raises(Refusal, match="--allowed-host"):
        OwnNames("localhost", [typed])
