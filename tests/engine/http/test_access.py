import asyncio
import re

import httpx
import pytest

from glm_server.access import Access
from glm_server.engine.http.gate import Gate
from glm_server.errors import Refusal
from glm_server.host.keys import KEY_VARIABLE, find_key
from tests.support.servers import assert_refused, run_cli

OPEN = {
    *("/health", "/generate", "/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
    *("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/models", "/v1/models/x", "/v1/responses", "/v1/responses/x", "/v1/responses/x/cancel"),
}


def status(demo, path, method="GET", **headers):
    return httpx.request(method, demo.url + path, headers=headers, trust_env=False).status_code


def test_either_header_carries_the_key(demo):
    assert status(demo, "/v1/models", authorization=f"bearer {demo.key}") == 200
    assert status(demo, "/v1/models", **{"x-api-key": demo.key}) == 200
    assert status(demo, "/v1/models", authorization=f"Bearer {demo.key}x") == 401
    assert status(demo, "/v1/models", authorization=f"Basic {demo.key}") == 401


def test_only_health_needs_no_key(demo):
    assert status(demo, "/health") == 200
    for path in ("/v1/models", "/metrics", "/health_generate", "/health/../server_info", "/docs"):
        assert status(demo, path) == 401


def test_every_route_that_is_not_listed_is_closed(demo, http):
    admin = {"Authorization": f"Bearer {demo.admin_key}"}
    routes = http.get("/openapi.json", headers=admin).json()["paths"]
    closed = [(re.sub("{.*}", "x", path), method) for path in routes for method in routes[path]]
    closed = [(path, method) for path, method in closed if path not in OPEN]
    assert len(closed) > 70
    assert {http.request(method, path).status_code for path, method in closed} == {403}
    assert http.post("/flush_cache", headers=admin).status_code == 200


@pytest.mark.parametrize(("key", "opens"), [("none", False), ("user", False), ("admin", True)])
def test_a_websocket_is_closed_to_a_key_holder(key, opens):
    # By ASGI, because the pinned uvicorn has no websocket library to make such a request with.
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    sent = asyncio.Queue()
    scope = {"type": "websocket", "path": "/v1/models", "headers": [(b"x-api-key", key.encode())]}
    asyncio.run(Gate(accept, Access("user", "admin"), lambda: False)(scope, None, sent.put))
    assert sent.get_nowait()["type"] == ("websocket.accept" if opens else "websocket.close")


def test_no_key_shows_anywhere(demo, http):
    info = http.get("/server_info", headers={"x-api-key": demo.admin_key}).text
    workers = [str((process.cmdline(), process.environ())) for process in demo.processes()]
    shown = " ".join([demo.log, info, http.get("/metrics").text, *demo.process.args, *workers])
    assert "model_path" in info
    assert demo.key not in shown
    assert demo.admin_key not in shown


def test_cors_is_for_the_configured_origin_alone(demo):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(f"{demo.url}/v1/chat/completions", headers=headers, trust_env=False)
        return reply.headers.get("access-control-allow-origin")

    assert allowed("https://chat.example") == "https://chat.example"
    assert allowed("https://other.example") is None


def test_metrics_are_on(http):
    assert "sglang:generation_tokens_total" in http.get("/metrics").text


def test_listening_beyond_loopback_needs_a_key():
    arguments = ("serve", "--host", "0.0.0.0", "--dry-run")
    assert_refused(run_cli(*arguments), "--api-key-file")
    result = run_cli(*arguments, GLM_SERVER_API_KEY="hush-hush")
    assert "--host=0.0.0.0" in result.stdout
    assert "hush-hush" not in result.stdout


@pytest.mark.parametrize(
    "flags", [["--api-key", "hush-hush"], ["--api-key=hush-hush"], ["--api-key-file", "hush-hush"]]
)
def test_a_key_on_the_command_line_is_refused_unrepeated(flags):
    result = run_cli("serve", *flags, "--dry-run")
    assert_refused(result)
    assert "hush-hush" not in result.stderr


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
