"""A server with no key, whose model turns one token into NaN."""

import json

import httpx
import pytest

from glm_server.demo.lines import GREETING, HELLO
from tests.support.servers import free_port, probe_environment, run_cli, serving

NAN_TOKEN = 1
CHAT = {"model": "glm-5", "messages": [{"role": "user", "content": GREETING}], "temperature": 0}


@pytest.fixture(scope="module", params=["--tp=1", pytest.param("--mtp", marks=pytest.mark.slow)])
def demo(request, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("no key"), (request.param, "--allowed-host=glm.example")
    with serving(folder, *flags, probes=["nan_after_a_token"], NAN_TOKEN=str(NAN_TOKEN)) as server:
        yield server


def test_it_answers_only_to_its_own_names(demo):
    def status(**headers):
        return httpx.get(f"{demo.url}/v1/models", headers=headers, trust_env=False).status_code

    assert [status(), status(host="glm.example"), status(origin=demo.url)] == [200] * 3
    assert [status(host="other.example"), status(origin="http://other.example")] == [403] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5, NAN_TOKEN]},
        {"prompt": [5, NAN_TOKEN], "temperature": 1, "seed": 1, "presence_penalty": 1},
        {"prompt": [5, NAN_TOKEN], "regex": "[a-z]+"},
        {"prompt": [5], "logit_bias": {NAN_TOKEN: 100}, "temperature": 0},
        {"prompt": [5], "logit_bias": {NAN_TOKEN: 100}, "frequency_penalty": 1, "logprobs": 1},
    ],
    ids=str,
)
def test_nan_logits_end_a_reply_with_an_error(demo, fields):
    url, body = f"{demo.url}/v1/completions", {"model": "glm-5", "max_tokens": 9} | fields
    whole = httpx.post(url, json=body, trust_env=False)
    assert (whole.status_code, "NaN" in whole.text) == (500, True), whole.text
    stream = httpx.post(url, json=body | {"stream": True}, trust_env=False).text
    last = json.loads(stream.removesuffix("data: [DONE]\n\n").rpartition("data: ")[2])
    assert "NaN" in last["error"]["message"]
    reply = demo.request("/v1/chat/completions", CHAT)
    assert reply["choices"][0]["message"]["content"] == HELLO.content


@pytest.mark.slow
def test_a_model_that_gives_only_nan_does_not_start(tmp_path):
    variables = probe_environment(tmp_path, ["nan_after_a_token"]) | {"NAN_TOKEN": "0"}
    result = run_cli("serve", "--device=cpu", "--port", free_port(), **variables)
    assert result.returncode == 1
    assert "logits are NaN" in result.stderr.splitlines()[-1]
