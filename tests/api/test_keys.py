import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from glm_server.api.access import Access
from glm_server.api.gate import Gate
from glm_server.api.key_edits import add_key, revoke_key
from glm_server.api.key_file import Key, parse
from glm_server.api.keys import KEY_VARIABLE, Source, find_key, find_source
from glm_server.api.own_names import OwnNames
from glm_server.api.tls import check_certificate
from glm_server.base.errors import Refusal
from tests.support.certificates import self_signed


@pytest.mark.parametrize(("key", "opens"), [("none", False), ("user", False), ("admin", True)])
def test_a_websocket_is_closed_to_a_key_holder(key, opens):
    # By ASGI, because the pinned uvicorn has no websocket library to make such a request with.
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    sent = asyncio.Queue()
    scope = {"type": "websocket", "path": "/v1/models", "headers": [(b"x-api-key", key.encode())]}
    asyncio.run(
        Gate(
            accept,
            Access([Source((Key("a", "user"), Key("b", "admin", "admin")))]),
            OwnNames("localhost"),
            lambda: False,
        )(scope, None, sent.put)
    )
    assert sent.get_nowait()["type"] == ("websocket.accept" if opens else "websocket.close")


@pytest.mark.parametrize("saved", [b"abc\r\n", b"\xef\xbb\xbfabc", "abc\r\n".encode("utf-16")])
def test_a_file_then_the_environment_then_a_credential(tmp_path, monkeypatch, saved):
    (tmp_path / "file").write_bytes(saved)
    (tmp_path / "api-key").write_text("credential")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    monkeypatch.setenv(KEY_VARIABLE, "variable")
    assert find_key(tmp_path / "file", None, "api-key") == "abc"
    assert [find_key(None, KEY_VARIABLE, "api-key") for _ in range(2)] == ["variable", "credential"]


@pytest.mark.parametrize("saved", ["", "\n", "# ann key", "cl\u00e9"])
def test_an_unusable_key_never_means_no_key(tmp_path, saved):
    (tmp_path / "file").write_text(saved)
    with pytest.raises(Refusal, match="the key is"):
        find_key(tmp_path / "file", None, "api-key")


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("#hush\n", [("default", "#hush", "user")]),
        ("sk-team-2024 #shared", [("default", "sk-team-2024", "user")]),
        ("default #hush # old", [("default", "#hush", "user")]),
        ("one\r\n\r\ntwo", [("default", "one", "user"), ("default-2", "two", "user")]),
        (
            " # team\nann\tk#1 #hers\nprom p METRICS",
            [("ann", "k#1", "user"), ("prom", "p", "metrics")],
        ),
        ("# glm-server keys, version 2\n", []),
    ],
)
def test_files_as_people_type_them(text, keys):
    assert [(key.name, key.secret, key.role) for key in parse(text, "file")] == keys


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{'hush' * 8} ann", "line 1: the name is not"),
        ("hush-hush-hush-hush carol", "name is longer than the key"),
        ("bob #revoked", "line 1: is one short word"),
        ("ann hush\nbob # left in May", "line 2: is one short word"),
        ("ann hush\ncarol", "line 2: is one short word"),
        ("ann: hush", "the name is not"),
        ("Ann Lee hush", "is not KEY, NAME KEY"),
        ("hush admin", "is not KEY, NAME KEY"),
        ("ann hush\nbob hush", "line 2: repeats the key of line 1"),
        ("# glm-server keys, version 3\nann hush", "newer release"),
    ],
)
def test_a_mistake_is_placed_and_no_key_is_shown(text, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        parse(text, "file")
    assert "hush" not in str(refusal.value)


def test_edits_keep_the_rest_and_do_not_race(tmp_path):
    (file := tmp_path / "real").write_text("#first\n")
    file.chmod(0o640)
    (link := tmp_path / "link").symlink_to(file)
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda n: add_key(link, f"user{n}", "user").secret, range(8)))
    file.write_text(f"{file.read_text()}# a note\n")
    revoke_key(link, "user0")
    assert {key.secret for key in parse(file.read_text(), file)} == {"#first", *added[1:]}
    assert file.read_text().endswith("# a note\n")
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o640)
    for edit in (lambda: add_key(link, "user1", "user"), lambda: revoke_key(link, "user0")):
        with pytest.raises(Refusal):
            edit()


def test_a_broken_edit_keeps_the_old_keys_and_the_last_key_can_be_revoked(tmp_path, caplog):
    (file := tmp_path / "keys").write_text("ann hush\n")
    access = Access([find_source(file, None, "api-key")])
    for damaged in "", None, "a b c d", "ann", "hush ann", "#disabled":
        file.unlink() if damaged is None else file.write_text(damaged)
        for _ in range(4):
            access.reload()
        assert access.holder_of(["hush"]).name == "ann"
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 6
    file.write_text("ann hush\n")
    revoke_key(file, "ann")
    access.reload(), access.reload()
    assert access.holder_of(["hush"]) is access.holder_of([""]) is None
    assert access.holder_of([access.probe.secret]) is access.probe


def test_a_certificate_that_cannot_work_is_refused(tmp_path):
    (certificate, key), (_, other) = self_signed(tmp_path), self_signed(tmp_path, "other")
    faults = {
        "one is missing": (certificate, None),
        "another certificate's": (certificate, other),
        "are not a certificate": (key, certificate),
        "cannot be read": (certificate, tmp_path / "none"),
    }
    for cause, files in faults.items():
        with pytest.raises(Refusal, match=cause):
            check_certificate(*files)
