"""The patch set, on a copy of the files that it touches."""

import base64
import hashlib
import shutil
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from glm_server.base.errors import Refusal
from glm_server.patching import apply
from glm_server.patching.diffs import shipped_hunks
from glm_server.patching.pins import PINS
from tests.support.servers import ROOT, assert_refused, run_cli

FILES = sorted({hunk.file for hunk in shipped_hunks()})


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def unpatched(tmp_path, monkeypatch):
    root = tmp_path / "site"
    for file in FILES:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(metadata.distribution("sglang").locate_file(file), root / file)
    monkeypatch.setattr(apply, "_site_packages", lambda: root)
    apply.set_patched(False)
    return root


def test_reverting_restores_the_bytes_of_sglangs_wheel(unpatched):
    recorded = {str(file): file.hash for file in metadata.files("sglang")}
    for file in FILES:
        digest = base64.urlsafe_b64encode(hashlib.sha256((unpatched / file).read_bytes()).digest())
        assert digest.decode().rstrip("=") == recorded[file].value


def test_applying_equals_git_apply_and_is_idempotent(unpatched, tmp_path):
    expected = shutil.copytree(unpatched, tmp_path / "by git")
    subprocess.run(
        ["git", "apply", *sorted(ROOT.glob("patches/*.patch"))], cwd=expected, check=True
    )
    assert apply.missing_patches()
    assert len(apply.set_patched(True)) == len(FILES)
    assert apply.set_patched(True) == apply.missing_patches() == []
    assert contents(unpatched) == contents(expected)


def test_a_hard_link_into_a_package_cache_stays_unpatched(unpatched, tmp_path):
    (tmp_path / "cached").hardlink_to(unpatched / FILES[0])
    before = (tmp_path / "cached").read_bytes()
    apply.set_patched(True)
    assert (tmp_path / "cached").read_bytes() == before != (unpatched / FILES[0]).read_bytes()


def test_one_conflict_changes_nothing(unpatched):
    (unpatched / shipped_hunks()[-1].file).write_text("edited")
    before = contents(unpatched)
    with pytest.raises(Refusal, match="was edited"):
        apply.set_patched(True)
    assert contents(unpatched) == before


def test_a_full_disk_changes_nothing(unpatched, monkeypatch):
    before, room = contents(unpatched), iter(range(2))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(Refusal, match="No space"):
        apply.set_patched(True)
    assert contents(unpatched) == before


def test_an_interrupted_run_is_noticed_and_finished(unpatched, monkeypatch):
    rename = Path.replace

    def rename_then_die(path, target):
        rename(path, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename_then_die)
        apply.set_patched(True)
    with pytest.raises(Refusal, match="patch apply"):
        apply.require_patches()
    apply.set_patched(True)
    assert apply.missing_patches() == []
    assert sorted(map(str, contents(unpatched))) == FILES


@pytest.mark.parametrize("command", [("patch", "apply"), ("serve", "--port", 1)])
@pytest.mark.parametrize("package", PINS)
def test_another_version_names_the_fix(tmp_path, package, command):
    (tmp_path / f"{package}-4.0.dist-info").mkdir()
    (tmp_path / f"{package}-4.0.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 4.0\n")
    assert_refused(run_cli(*command, PYTHONPATH=str(tmp_path)), f"{package}=={PINS[package]}")


def test_the_pins_and_the_index_are_current():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for name, version in PINS.items():
        assert f"{name}=={version}" in dependencies
        assert f"\n{name}=={version} " in (ROOT / "requirements.lock").read_text()
    assert all(hunk.patch in (ROOT / "patches/README.md").read_text() for hunk in shipped_hunks())
