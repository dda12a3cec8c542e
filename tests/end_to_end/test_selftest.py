"""`selftest` on a CPU, and the arguments that it takes."""

import pytest

from tests.support.servers import run_cli


@pytest.mark.slow
def test_selftest_passes_and_writes_its_report(tmp_path):
    result = run_cli(
        "selftest",
        "--device",
        "cpu",
        "--tp",
        2,
        "--mtp",
        "--ram-cache",
        "--expert-ram=1GiB",
        "--report",
        tmp_path / "report",
        timeout=900,
    )
    assert result.returncode == 0, result.stdout
    report = (tmp_path / "report").read_text()
    for phrase in ("sglang 0.5.23", "--tp=2", "--mtp", "7 of 7", "320 tokens came back", "skip"):
        assert phrase in report


@pytest.mark.parametrize(
    ("arguments", "tried", "not_tried"),
    [
        (["--ram-cache", "MODEL"], ["--ram-cache="], []),
        (["MODEL", "--ram-cache"], ["--ram-cache="], []),
        (["MODEL", "--ram-cache", "512 GiB", "--port", "1"], ["--ram-cache="], ["512", "port"]),
        (["MODEL", "--cache-shards=2", "--kv-cache-dtype", "fp8"], ["shards=2", "fp8_e4m3"], []),
        (["MODEL", "--pp=4", "--api-key-file=/none"], ["--pp=2"], ["none"]),
        (
            [
                "MODEL",
                "--cuda-graph-bs-decode",
                "1",
                "2",
                "--chat-template",
                "x",
                "--disable-radix-cache",
            ],
            ["--cuda-graph-bs-decode 1 2 --disable-radix-cache"],
            ["template"],
        ),
        (
            ["MODEL", "--tp=2", "--pp=2", "--hosts=127.0.0.1,127.0.0.2", "--cluster-interface=lo"],
            ["--tp=2 --pp=1"],
            ["hosts"],
        ),
    ],
)
def test_it_takes_the_arguments_of_serve(tiny_file, arguments, tried, not_tried):
    words = [tiny_file if word == "MODEL" else word for word in arguments]
    result = run_cli("selftest", *words, "--device=cpu", "--dry-run")
    assert result.returncode == 0, result.stderr
    assert all(phrase in result.stdout for phrase in tried), result.stdout
    assert not any(phrase in result.stdout for phrase in not_tried), result.stdout
