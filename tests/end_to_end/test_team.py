"""The demo as a team runs it: named keys, TLS, Prometheus, and the page in a real Chromium."""

import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import time
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from glm_server.demo.lines import GREETING, HELLO
from tests.support.certificates import self_signed
from tests.support.servers import ROOT, assert_refused, free_port, run_cli, serving, wait_until

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"
QUESTION = {"messages": [{"role": "user", "content": GREETING}], "temperature": 0}
ENDLESS = {"ignore_eos": True, "max_tokens": 60_000}
HTML = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("team"), free_port()
    certificate, key = self_signed(folder)
    file = "--api-key-file", folder / "keys"
    roles = {"ann": "user", "bob": "user", "cat": "user", "root": "admin", "scraper": "metrics"}
    keys = {
        name: run_cli("keys", "add", name, *file, "--role", role).stdout.strip()
        for name, role in roles.items()
    }
    flags = *file, "--tls-cert", certificate, "--tls-key", key, "--max-requests-per-key", 1
    flags += "--expert-ram", "1GiB", "--drain-timeout", 0
    with contextlib.ExitStack() as running:

        def start():
            it.server = running.enter_context(serving(folder, *flags, port=port))

        def client(name):
            trusted = ssl.create_default_context(cafile=certificate)
            headers = {"x-api-key": keys[name]}
            return httpx.Client(
                base_url=it.url, headers=headers, verify=trusted, timeout=60, trust_env=False
            )

        it = SimpleNamespace(url=f"https://127.0.0.1:{port}", folder=folder, file=file, keys=keys)
        it.start, it.stop, it.client, it.certificate = start, running.close, client, certificate
        start()
        yield it


def test_a_revoked_key_is_out_while_another_streams_within_its_limit(team):
    ann, cat = team.client("ann"), team.client("cat")
    with ann.stream("POST", CHAT, json=QUESTION | ENDLESS | {"stream": True}) as reply:
        next(lines := reply.iter_lines())
        refused = ann.post(CHAT, json=QUESTION)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
        assert cat.post(CHAT, json=QUESTION).status_code == 200
        assert run_cli("keys", "revoke", "cat", *team.file).returncode == 0
        time.sleep(2)
        assert cat.post(CHAT, json=QUESTION).status_code == 401
        so_far = ann.get("/status").json()["usage"]["ann"]["generated_tokens"]
        assert any(n > 2 * so_far + 10 for n, _ in enumerate(lines))
    wait_until(lambda: ann.post(CHAT, json=QUESTION).status_code == 200, 10, "her place to be free")
    assert run_cli("keys", "list", *team.file).stdout.split()[::2] == [
        "ann",
        "bob",
        "root",
        "scraper",
    ]


def test_each_role_sees_its_own(team):
    scraper, bob, root = map(team.client, ("scraper", "bob", "root"))
    assert [scraper.get(path).status_code for path in ("/metrics", "/status")] == [200, 403]
    assert scraper.post(CHAT, json=QUESTION).status_code == 403
    assert list(bob.get("/status").json()["usage"]) == ["bob"]
    assert {"ann", "cat"} <= root.get("/status").json()["usage"].keys()
    bob.get("/v1/models", params={"key": team.keys["bob"]})
    processes = [psutil.Process(team.server.process.pid), *team.server.processes()]
    shown = [team.server.log, scraper.get("/metrics").text, root.get("/server_info").text]
    shown += [str((it.cmdline(), it.environ())) for it in processes]
    assert not any(key in text for key in team.keys.values() for text in shown)


def test_the_commands_work_over_tls_and_a_renewal_needs_no_restart(team):
    assert_refused(run_cli("check", team.url, "--quick", *team.file), "--cacert")
    self_signed(team.folder)
    wait_until(lambda: "Read a new certificate" in team.server.log, 10, "the renewal")
    trusting = *team.file, "--cacert", team.certificate
    assert run_cli("check", team.url, "--quick", *trusting).returncode == 0
    assert f'"{team.url}/v1"' in run_cli("connect", "codex", team.url, *trusting).stdout


def test_prometheus_has_every_metric_of_the_dashboard_and_the_rules(team, tmp_path):
    folder, port = shutil.copytree(ROOT / "monitoring", tmp_path / "monitoring"), free_port()
    (folder / "glm-server.key").write_text(f"{team.keys['scraper']}\n")
    config = (folder / "prometheus.yml").read_text().replace(":30000", f":{team.server.port}")
    config += f"    scheme: https\n    tls_config: {{ca_file: {team.certificate}}}\n"
    (folder / "prometheus.yml").write_text(config)
    subprocess.run(["promtool", "check", "config", folder / "prometheus.yml"], check=True)
    panels = json.loads((folder / "dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m")
        for it in panels
        for target in it["targets"]
    ]
    names = re.findall(
        r"(?:sglang:|glm_server_)\w+", f"{queries}{(folder / 'alerts.yml').read_text()}"
    )

    def query(expression):
        with contextlib.suppress(httpx.TransportError, ValueError):
            url = f"http://127.0.0.1:{port}/api/v1/query"
            return httpx.get(url, params={"query": expression}, trust_env=False).json().get("data")

    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder) as prometheus:
        try:
            wait_until(lambda: (query("up == 1") or {}).get("result"), 60, "a scrape", 0.5)
            assert [name for name in names if not query(name)["result"]] == []
            assert all(map(query, queries))
        finally:
            prometheus.terminate()


@pytest.fixture
def page(team):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(ignore_https_errors=True, viewport={"width": 1100, "height": 720})
        page.urls, page.faults = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda it: "Content Security" in it.text and page.faults.append(it))
        expect.set_options(timeout=30_000)
        page.goto(team.url)
        yield page
    assert page.faults == []
    assert all(url.startswith(team.url) for url in page.urls)
    assert not any(key in url for key in team.keys.values() for url in page.urls)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def ask(page, text, **fields):
    """`fields` are added to the page's request. Returns the reply's part of the page."""

    def amend(route):
        route.continue_(post_data=route.request.post_data_json | {"temperature": 0} | fields)

    page.route(f"**{CHAT}", amend, times=1)
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()
    return page.locator(".reply").last


def test_the_page_forgets_a_member_whose_key_is_revoked(team, page):
    key = run_cli("keys", "add", "dan", *team.file).stdout.strip()
    team.keys["dan"] = key
    wait_until(lambda: team.client("dan").get("/status").is_success, 10, "the new key")
    sign_in(page, key)
    expect(ask(page, GREETING).locator(".answer")).to_have_text(HELLO.content)
    page.get_by_label("Message").fill("a private draft")
    run_cli("keys", "revoke", "dan", *team.file)
    sign_in(page, team.keys["bob"])
    expect(page.locator("#usage")).to_contain_text("bob")
    expect(page.locator("#turns")).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("")


def test_the_page(team, page):
    sign_in(page, "wrong")
    expect(page.get_by_text("does not know this key")).to_be_visible()
    sign_in(page, team.keys["root"])
    expect(page.locator("#model")).to_contain_text("TP 1, PP 1")
    expect(page.locator("#settings")).to_contain_text(f"ANTHROPIC_BASE_URL={team.url}")

    reply = ask(page, GREETING)
    expect(reply.locator(".note")).to_contain_text("a second")
    expect(reply.locator(".answer")).to_have_text(HELLO.content)
    expect(reply.locator("details p")).to_be_hidden()
    expect(reply.locator("summary")).to_be_visible()
    expect(page.locator("#usage tr", has_text="root").locator("td").nth(1)).to_have_text("1")
    expect(page.locator("#usage")).to_contain_text("ann")
    if path := os.environ.get("SCREENSHOT"):  # for the README
        with team.client("bob") as bob:
            for turn in range(25):
                system = {
                    "role": "system",
                    "content": "You are a helpful assistant. " * (20 + turn),
                }
                bob.post(CHAT, json={"messages": [system, *QUESTION["messages"]]})
                page.wait_for_timeout(900)
        page.screenshot(path=path, full_page=True)

    reply = ask(
        page, HTML, ebnf=f'root ::= "{HTML}"', chat_template_kwargs={"enable_thinking": False}
    )
    expect(reply.locator(".answer")).to_have_text(HTML)
    expect(page.locator("#turns img, #turns b")).to_have_count(0)

    reply = ask(page, GREETING, **ENDLESS)
    expect(reply.locator("summary")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(reply.locator(".note")).to_contain_text("Stopped.")
    expect(page.get_by_text("0 running")).to_be_visible()

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.screenshot(path=team.folder / "phone.png", full_page=True)

    team.stop()
    expect(page.get_by_text("The server is away")).to_be_visible()
    team.start()
    expect(page.get_by_text("The server is away")).to_be_hidden()
    page.get_by_role("button", name="Clear").click()
    expect(ask(page, GREETING).locator(".answer")).to_have_text(HELLO.content)
