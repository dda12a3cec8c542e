import json
import re
import socket
from collections import Counter

import httpx
import pytest

from tests.support.servers import wait_until

OPEN = {
    *("/", "/health", "/generate", "/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"),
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


def test_only_health_and_the_page_need_no_key(demo):
    for path in "/health", "/", "/page/main.js":
        assert status(demo, path) == 200
    for path in (
        "/v1/models",
        "/metrics",
        "/status",
        "/health_generate",
        "/health/../server_info",
        "/docs",
    ):
        assert status(demo, path) == 401


def test_every_route_that_is_not_listed_is_closed(demo, http):
    admin = {"Authorization": f"Bearer {demo.admin_key}"}
    routes = http.get("/openapi.json", headers=admin).json()["paths"]
    closed = [(re.sub("{.*}", "x", path), method) for path in routes for method in routes[path]]
    closed = [(path, method) for path, method in closed if path not in OPEN]
    assert len(closed) > 70
    assert {http.request(method, path).status_code for path, method in closed} == {403}
    assert http.post("/flush_cache", headers=admin).status_code == 200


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


@pytest.mark.parametrize("streamed", [False, True])
def test_usage_is_counted_as_it_is_reported(demo, http, streamed):
    def used():
        return Counter(http.get("/status").json()["usage"]["default"])

    body = {"messages": [{"role": "user", "content": "A private word. " * 30}], "n": 2}
    body |= {"max_tokens": 9, "stream": streamed, "stream_options": {"include_usage": True}}
    before, reply = used(), http.post("/v1/chat/completions", json=body).text
    usage = json.loads(reply.split("data: ")[-2] if streamed else reply)["usage"]
    counts = (
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens"],
    )
    assert used() - before == {"requests": 1} | dict(
        zip(("prompt_tokens", "cached_tokens", "generated_tokens"), counts, strict=True)
    )
    line = r"key=default \S+ status=200 prompt={} cached={} generated={} first_token=\S+ speed=\S+"
    wait_until(lambda: re.search(line.format(*counts), demo.log), 5, "the request's line")
    assert "private word" not in demo.log


def test_an_ordinary_key_sees_only_its_own_name_in_the_metrics(demo, http):
    def names(key):
        text = http.get("/metrics", headers={"Authorization": f"Bearer {key}"}).text
        return set(re.findall(r'key="(\w+)"', text))

    body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
    for key in demo.key, demo.admin_key:
        http.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"})
    assert names(demo.key) == {"default"}
    assert len(names(demo.admin_key)) == 2


def test_a_route_that_needs_no_key_reads_no_body(demo):
    with socket.create_connection(("127.0.0.1", demo.port), timeout=10) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\nContent-Length: 16000000\r\n\r\n")
        assert b" 200 " in connection.recv(100)


def long_reply(rid, tokens):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": [1, 2], "rid": rid, "sampling_params": sampling, "stream": True}


def events_of(reply):
    lines = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
    return (json.loads(line)["meta_info"] for line in lines)


def test_no_request_id_can_end_anothers_reply(http):
    rid = "a-request-of-my-own-1"
    with http.stream("POST", "/generate", json=long_reply(rid, 500)) as reply:
        next(events := events_of(reply))
        for other in rid, rid[:-2]:
            assert http.post("/generate", json=long_reply(other, -1)).status_code == 400
            with http.stream("POST", "/generate", json=long_reply(other, 500)) as abandoned:
                assert next(events_of(abandoned))["id"] == other
        *_, last = events
    assert (last["id"], last["completion_tokens"]) == (rid, 500)


def test_a_request_id_like_a_health_probes_is_answered(http):
    with http.stream("POST", "/generate", json=long_reply("a-request-of-my-own-2", 500)) as busy:
        next(events := events_of(busy))
        body = {"model": "glm-5", "prompt": "a", "max_tokens": 2, "rid": "HEALTH_CHECK_0123456789"}
        assert http.post("/v1/completions", json=body, timeout=30).json()["id"] == body["rid"]
        assert next(events)


def test_an_admin_can_abort_a_request_by_its_clients_id(demo, http):
    rid = "a-request-of-my-own-3"
    with http.stream("POST", "/generate", json=long_reply(rid, 8000)) as reply:
        next(events := events_of(reply))
        http.post("/abort_request", json={"rid": rid}, headers={"x-api-key": demo.admin_key})
        *_, last = events
    assert last["finish_reason"]["type"] == "abort"
