"""The commands, with the real huggingface_hub client, against a loopback Hub."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from glm_server.base.errors import Refusal
from glm_server.demo.lines import DEMO_MODEL
from glm_server.hub import download
from glm_server.hub.names import HubName, hub_name, quants_among
from glm_server.hub.repository import RemoteFile, Repository
from tests.support.hub import REPO, TOKEN, running_hub
from tests.support.servers import assert_refused, free_port, run_cli

DEMO = "GLM-Q8_0.gguf"


@pytest.fixture
def hub(tiny_file):
    shards = sorted(tiny_file.parent.glob("*.gguf"))
    files = {f"UD-Q4_K_XL/{p.name.replace('tiny', 'GLM-UD-Q4_K_XL')}": p for p in shards}
    with running_hub() as hub:
        hub.publish(files | {DEMO: DEMO_MODEL, "README.md": Path(__file__)})
        yield hub


@pytest.fixture
def cli(hub, tmp_path):
    def run(*arguments, **variables):
        folders = {"HF_HOME": str(tmp_path / "hf"), "GLM_SERVER_MODELS": str(tmp_path / "store")}
        hub_access = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        return run_cli(*arguments, **folders | hub_access | variables)

    return run


def pulled(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def test_every_quant_is_planned_from_headers_alone(hub, cli, hollow):
    shards = {f"UD-IQ2_XXS/{path.name}": path for path in hollow.parent.glob("*.gguf")}
    hub.publish(shards | {DEMO: DEMO_MODEL, "GLM-Q2_K.gguf": Path(__file__)})
    rows = json.loads(cli("plan", REPO, "--gpus", "2x96", "--json").stdout)
    assert {row["quant"]: row["fits"] for row in rows} == {
        "Q2_K": False,
        "Q8_0": True,
        "UD-IQ2_XXS": False,
    }
    assert "not a GGUF" in rows[0]["refusal"]
    assert sum(hub.sent.values()) < 20 << 20
    assert "short on the fullest card" in cli("plan", REPO, "--gpus", "2x96").stdout


@pytest.mark.parametrize(
    "fault", [{}, {"ignores_ranges": True}, {"drops_after": 700_000, "busy_replies": 2}]
)
def test_pull_fetches_one_quant_whole(hub, cli, tiny_file, fault):
    vars(hub).update(fault)
    first = pulled(cli("pull", f"{REPO}:ud-q4_k_xl"))
    originals = sorted(tiny_file.parent.glob("*.gguf"))
    assert [p.read_bytes() for p in sorted(first.parent.iterdir())] == [
        p.read_bytes() for p in originals
    ]
    assert DEMO not in hub.sent


def test_remote_and_local_inspection_agree(cli):
    remote, local = (
        json.loads(cli("inspect", m, "--json").stdout) for m in (f"{REPO}:Q8_0", DEMO_MODEL)
    )
    assert remote | {"files": None} == local | {"files": None}


def test_a_broken_pull_resumes_at_its_revision_and_then_needs_no_network(hub, cli, tiny_file):
    hub.drops_after, hub.budget = 1 << 20, 2 << 20
    assert_refused(cli("pull", f"{REPO}:Q8_0"), "403")
    pinned, hub.budget = next(iter(hub.revisions)), None
    hub.publish({DEMO: tiny_file})
    path = pulled(cli("pull", f"{REPO}:Q8_0"))
    assert (path.parent.name, path.read_bytes()) == (pinned, DEMO_MODEL.read_bytes())
    assert hub.sent[DEMO] < DEMO_MODEL.stat().st_size + (1 << 19)
    assert str(path) in cli("plan", f"{REPO}:Q8_0", HF_HUB_OFFLINE="1").stdout


def test_a_new_revision_reuses_unchanged_files(hub, cli):
    old = pulled(cli("pull", f"{REPO}:Q8_0"))
    newest = hub.publish({DEMO: DEMO_MODEL})
    new = pulled(cli("pull", f"{REPO}:Q8_0@main"))
    assert new.parent.name == newest
    assert new.samefile(old)


def test_a_wrong_hash_is_never_served(hub, cli, tmp_path):
    hub.corrupts = True
    assert_refused(cli("pull", f"{REPO}:Q8_0"), DEMO, "hash")
    assert not list(tmp_path.rglob("*.gguf*"))


def test_a_gated_repository_and_its_token(hub, cli):
    hub.gated = True
    assert_refused(cli("pull", f"{REPO}:Q8_0"), "gated", "HF_TOKEN")
    assert pulled(cli("pull", f"{REPO}:Q8_0", HF_TOKEN=TOKEN)).is_file()
    assert hub.tokens_seen_by_cdn == []


@pytest.mark.parametrize("command", ["inspect", "plan", "serve", "pull"])
def test_exl3_is_named_before_any_download(hub, cli, tiny_safetensors, tmp_path, command):
    config = json.loads((tiny_safetensors / "config.json").read_text())
    (changed := tmp_path / "changed").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "exl3"}})
    )
    hub.publish({path.name: path for path in tiny_safetensors.iterdir()} | {"config.json": changed})
    assert_refused(cli(command, REPO), "EXL3")
    assert "model.safetensors" not in hub.sent


def test_an_index_left_beside_a_gguf_is_no_checkpoint():
    from glm_server.hub.repository import RemoteFile, Repository

    names = "m-Q8_0.gguf", "config.json", "model.safetensors.index.json"
    files = {name: RemoteFile(name, 1, "git", "") for name in names}
    assert list(Repository(REPO, "main", files).quants()) == ["Q8_0"]


def test_a_safetensors_checkpoint_is_planned_and_pulled(hub, cli, tiny_safetensors):
    hub.publish({path.name: path for path in tiny_safetensors.iterdir()})
    assert json.loads(cli("plan", REPO, "--gpus", "2x24", "--json").stdout)["tp"] == 2
    assert hub.sent["model.safetensors"] < 1 << 20
    folder = pulled(cli("pull", REPO))
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
        p.name: p.read_bytes() for p in tiny_safetensors.iterdir()
    }


@pytest.mark.parametrize(
    ("model", "phrase"),
    [
        (REPO, "Q8_0, UD-Q4_K_XL"),
        (f"{REPO}:Q9", "no quant Q9"),
        ("no/one:Q8_0", "no public repo"),
        (f"{REPO}:Q8_0@v9", "revision"),
    ],
)
def test_wrong_names(cli, model, phrase):
    assert_refused(cli("pull", model), phrase)


def test_an_unreachable_hub_may_pass(cli):
    result = cli("pull", f"{REPO}:Q8_0", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    assert_refused(result, "network", status=75)


def test_space_is_checked_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("GLM_SERVER_MODELS", str(tmp_path))
    huge = RemoteFile(DEMO, shutil.disk_usage(tmp_path).total + 1, "sha256", "")
    with pytest.raises(Refusal, match="is free"):
        download.download(Repository(REPO, "0" * 40, {DEMO: huge}), "Q8_0", pytest.fail)


def test_a_version_1_record_opens_and_a_later_one_is_refused(cli, tmp_path):
    folder = tmp_path / "store" / REPO
    (folder / "abc").mkdir(parents=True)
    shutil.copy(DEMO_MODEL, folder / "abc" / DEMO)
    record = {"version": 1, "repo": REPO, "quant": "Q8_0", "revision": "abc", "files": {DEMO: "0"}}
    (folder / "q8_0.json").write_text(json.dumps(record))
    assert pulled(cli("pull", f"{REPO}:Q8_0")) == folder / "abc" / DEMO
    (folder / "q8_0.json").write_text(json.dumps(record | {"version": 2}))
    assert_refused(cli("pull", f"{REPO}:Q8_0"), "upgrade glm-server")


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert hub_name("hf.co/a/b.c:UD-Q2_K_XL@v1") == HubName("a/b.c", "UD-Q2_K_XL", "v1")
    assert [hub_name(path) for path in ("models/typo", "a/b.gguf", "./a/b", "/a/b", "a")] == [
        None
    ] * 5
    files = [
        "a/G-5.2-Q4_K_M-00002-of-00002.gguf",
        "G.i1-IQ1_S.gguf",
        "mmproj-F16.gguf",
        "x/BF16.gguf",
        "y/BF16.gguf",
    ]
    assert quants_among(files) == {
        "Q4_K_M": "a/G-5.2-Q4_K_M-00001-of-00002.gguf",
        "IQ1_S": "G.i1-IQ1_S.gguf",
        "x/BF16": "x/BF16.gguf",
        "y/BF16": "y/BF16.gguf",
    }


@pytest.mark.parametrize(
    "link",
    [
        "https://huggingface.co/{}/tree/main/UD-Q4_K_XL",
        " huggingface.co/{}/tree/main/UD-Q4_K_XL/\n",
        "https://hf.co/{}/resolve/main/{}?download=true",
        "hf://{}/{}",
        "https://huggingface.co/{}?show_file_info={}",
    ],
)
def test_a_link_is_the_quant_that_it_shows(hub, cli, link):
    shard = max(name for name in next(iter(hub.revisions.values())) if name.startswith("UD-"))
    path = pulled(cli("pull", link := link.format(REPO, shard)))
    for name in link, f"{REPO}:UD-Q4_K_XL":
        assert pulled(cli("pull", name, HF_HUB_OFFLINE="1")) == path


def test_a_link_to_no_model_lists_the_quants(cli):
    link = f"https://huggingface.co/{REPO}/blob/main/README.md"
    assert_refused(cli("inspect", link), "no model's file", "Q8_0, UD-Q4_K_XL")


@pytest.mark.parametrize("name", [REPO, f"{REPO}:q8_0", f"hf.co/{REPO}/blob/main/{DEMO}.part2of2"])
def test_a_file_in_parts_gets_the_commands_that_join_it(hub, cli, name):
    hub.publish({f"{DEMO}.part{n}of2": DEMO_MODEL for n in (1, 2)})
    assert_refused(
        cli("pull", name), "hf download", f"cat {DEMO}.part1of2 {DEMO}.part2of2 > {DEMO}"
    )


def test_models_are_listed_and_removed_unless_served(hub, cli, tmp_path):
    def listed():
        return {it["name"]: it for it in json.loads(cli("models", "--json").stdout)}

    old, other = (pulled(cli("pull", f"{REPO}:{quant}")) for quant in ("Q8_0", "UD-Q4_K_XL"))
    hub.publish({DEMO: DEMO_MODEL})
    new, leftover = pulled(cli("pull", f"{REPO}:Q8_0@main")), f"{REPO}@{old.parent.name[:12]}"
    (new.parents[1] / "config.json").write_text('{"version": 7}')  # someone else's
    assert listed()[f"{REPO}:Q8_0"]["bytes"] == DEMO_MODEL.stat().st_size
    assert listed()[leftover]["state"] == "leftover"
    with subprocess.Popen(["sh", "-c", "read line", f"--model-path={new}"], stdin=subprocess.PIPE):
        assert_refused(cli("models", "remove", f"{REPO}:q8_0"), "is being served")
    for name in leftover, f"{REPO}:q8_0":
        assert cli("models", "remove", name).returncode == 0
    assert list(listed()) == [f"{REPO}:UD-Q4_K_XL"]
    assert (old.exists(), new.parent.exists(), other.exists()) == (False, False, True)
    assert_refused(cli("models", "remove", "../.."), "glm-server models")


@pytest.mark.slow
def test_a_typo_is_refused_before_the_download(hub, cli):
    assert_refused(cli("serve", f"{REPO}:Q8_0", "--enable-lora", "--port", free_port()), "lora")
    assert not json.loads(cli("models", "--json", "list").stdout)
