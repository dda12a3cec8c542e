"""`serve` refuses before sglang starts: the file, the cause, the remedy, and status 2."""

import dataclasses
import os
import shutil
import socket
import struct
import subprocess

import pytest

from glm_server.demo.lines import DEMO_MODEL
from tests.support.servers import assert_refused, run_cli


@pytest.fixture
def refused(tmp_path):
    # Importing either would take seconds, so a refusal must come without them.
    for heavy in ("torch", "sglang", "gguf"):
        (tmp_path / f"{heavy}.py").write_text("raise SystemExit('imported ' + __name__)")

    def check(arguments, *phrases):
        assert_refused(run_cli("serve", *arguments, PYTHONPATH=str(tmp_path)), *phrases)

    return check


@pytest.fixture
def shards(tiny_file, tmp_path):
    return sorted(shutil.copytree(tiny_file.parent, tmp_path / "set").glob("*.gguf"))


def test_no_such_file(refused, tmp_path):
    refused([tmp_path / "none.gguf"], "none.gguf", "no such file")


def test_a_missing_shard(refused, shards):
    shards[1].unlink()
    refused([shards[0]], shards[1], "missing")


def test_a_truncated_shard(refused, shards):
    os.truncate(shards[2], shards[2].stat().st_size - 1000)
    refused([shards[0]], shards[2], "truncated")


def test_shards_of_different_models(refused, shards, tiny, tmp_path):
    fewer = dict(list(tiny.tensors.items())[1:])
    dataclasses.replace(tiny, tensors=fewer).write(tmp_path / "tiny.gguf", tensors_per_shard=30)
    shutil.copy(tmp_path / shards[1].name, shards[1])
    refused([shards[0]], shards[1], "different model")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"", "empty"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0), "past the limit"),
    ],
)
def test_not_a_model(refused, tmp_path, content, phrase):
    (tmp_path / "m.gguf").write_bytes(content)
    refused([tmp_path / "m.gguf"], "m.gguf", phrase)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"general.architecture": "glm4moe"}, "glm4moe"),
        ({"glm-dsa.attention.q_lora_rank": None}, "q_lora_rank is missing"),
        ({"glm-dsa.embedding_length": 512}, "has the shape"),
    ],
)
def test_wrong_metadata(refused, tiny, tmp_path, keys, phrase):
    metadata = {key: value for key, value in (tiny.metadata | keys).items() if value is not None}
    refused(
        [dataclasses.replace(tiny, metadata=metadata).write(tmp_path / "m.gguf")], "m.gguf", phrase
    )


@pytest.mark.parametrize(
    ("field", "value", "phrase"),
    [
        (0, b"X", "output_norm.weight is missing"),
        (30, struct.pack("<I", 139), "ik_llama.cpp"),
        (34, struct.pack("<Q", 0), "overlap"),
    ],
)
def test_a_wrong_tensor_entry(refused, tmp_path, field, value, phrase):
    data = bytearray(DEMO_MODEL.read_bytes())
    start = data.index(b"output_norm.weight") + field
    data[start : start + len(value)] = value
    (tmp_path / "m.gguf").write_bytes(data)
    refused([tmp_path / "m.gguf"], "m.gguf", phrase)


@pytest.mark.parametrize("tp", [9, 16])
def test_a_split_that_cannot_be_made(refused, hollow, tp):
    refused([hollow, "--tp", tp], f"--tp {tp} cannot split", "1, 2, 3, 4, 5, 6, 7, 8")


def test_a_port_in_use(refused):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(["--port", taken.getsockname()[1]], "in use")


def test_a_truncated_safetensors_checkpoint(refused, tiny_safetensors, tmp_path):
    folder = shutil.copytree(tiny_safetensors, tmp_path / "copy")
    os.truncate(folder / "model.safetensors", 1 << 20)
    refused([folder], "model.safetensors", "truncated")


def test_a_model_after_sglangs_flags_is_not_taken_for_the_demo(refused):
    refused(["--log-level", "debug", DEMO_MODEL], "MODEL first")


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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bogus"], "unrecognized arguments: --bogus"),
        pytest.param(
            ["--ep-size=2", "--tp=2"], "--ep-size 2: does not work", marks=pytest.mark.slow
        ),
        pytest.param(["--log-level=loud"], "LOUD", marks=pytest.mark.slow),
    ],
)
def test_a_dry_run_refuses_what_sglang_would(flags, cause):
    assert_refused(result := run_cli("serve", *flags, "--dry-run"), cause)
    assert len(result.stderr.splitlines()) < 6


@pytest.mark.parametrize("named", ["m.gguf.part01of12", "m.gguf.part12of12", "m.gguf", ""])
def test_the_command_for_a_file_in_parts_joins_it(tmp_path, named):
    (folder := tmp_path / "it's here").mkdir()
    data = DEMO_MODEL.read_bytes()
    for n, start in enumerate(range(0, len(data), size := len(data) // 12 + 1), 1):
        (folder / f"m.gguf.part{n:02}of12").write_bytes(data[start : start + size])
    assert_refused(result := run_cli("inspect", folder / named), "12 parts")
    subprocess.run(result.stderr.partition("run: ")[2], shell=True, check=True)
    assert (folder / "m.gguf").read_bytes() == data


@pytest.mark.parametrize(("number", "name"), [(41, "Q1_0"), (42, "Q2_0")])
def test_a_mainline_type_that_is_not_served_is_named(refused, tmp_path, number, name):
    tensor = struct.pack("<Q1sIQIQ", 1, b"t", 1, 128, number, 0)
    (file := tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + tensor)
    refused([file], f"{name}, which llama.cpp has")
