import asyncio

import pytest

from glm_server.api.access import Access
from glm_server.api.gate import Gate
from glm_server.api.keys import KEY_VARIABLE, find_key
from glm_server.base.errors import Refusal


@pytest.mark.parametrize(("key", "opens"), [("none", False), ("user", False), ("admin", True)])
def test_a_websocket_is_closed_to_a_key_holder(key, opens):
    # By ASGI, because the pinned uvicorn has no websocket library to make such a request with.
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    sent = asyncio.Queue()
    scope = {"type": "websocket", "path": "/v1/models", "headers": [(b"x-api-key", key.encode())]}
    asyncio.run(Gate(accept, Access("user", "admin"), lambda: False)(scope, None, sent.put))
    assert sent.get_nowait()["type"] == ("websocket.accept" if opens else "websocket.close")


@pytest.mark.parametrize("saved", [b"abc\r\n", b"\xef\xbb\xbfabc", "abc\r\n".encode("utf-16")])
def test_a_file_then_the_environment_then_a_credential(tmp_path, monkeypatch, saved):
    (tmp_path / "file").write_bytes(saved)
    (tmp_path / "api-key").write_text("credential")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    monkeypatch.setenv(KEY_VARIABLE, "variable")
    assert find_key(tmp_path / "file", None, "api-key") == "abc"
    assert [find_key(None, KEY_VARIABLE, "api-key") for _ in range(2)] == ["variable", "credential"]


@pytest.mark.parametrize("saved", ["", "\n", "two words", "one\ntwo"])
def test_an_unusable_key_never_means_no_key(tmp_path, saved):
    (tmp_path / "file").write_text(saved)
    with pytest.raises(Refusal, match="the key is"):
        find_key(tmp_path / "file", None, "api-key")
