"""sglang's own argument resolution, which plain `sglang serve` runs too."""

import os
from unittest import mock

import pytest


@pytest.fixture
def resolve(sglang_plugin, tiny_file):
    from sglang.srt.arg_groups.overrides import resolving_view
    from sglang.srt.server_args import prepare_server_args

    def resolved(*flags, model=tiny_file):
        arguments = prepare_server_args(["--model-path", str(model), *flags])
        arguments.resolve_once()
        return resolving_view(arguments)

    with mock.patch.dict(os.environ):
        yield resolved


def test_a_gguf_gets_our_backend_and_no_prefill_graphs(resolve):
    args = resolve()
    assert (args.attention_backend, args.page_size, args.device) == ("sm120_sparse_mla", 64, "cpu")
    assert args.cuda_graph_config.prefill.backend == "disabled"


def test_every_reason_is_listed_at_once(resolve, capsys):
    with pytest.raises(SystemExit, match="2"):
        resolve(
            *("--tokenizer-worker-num", "2", "--kv-cache-dtype", "fp8_e5m2"),
            *("--cuda-graph-backend-prefill", "breakable", "--dtype", "float16"),
        )
    reasons = capsys.readouterr().err
    for subject in ("--tokenizer-worker-num 2", "fp8_e5m2", "prefill CUDA graphs", "float16"):
        assert subject in reasons


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--tp", "4"], "use --tp 1, 2"),
        (["--tp", "2", "--ep-size", "2"], "--ep-size 2"),
        (["--attention-backend", "torch_native"], "attends densely"),
    ],
)
def test_refused(resolve, capsys, flags, phrase):
    with pytest.raises(SystemExit, match="2"):
        resolve(*flags)
    assert phrase in capsys.readouterr().err


def test_an_unpatched_sglang_names_the_command(resolve, monkeypatch, capsys):
    monkeypatch.setattr("glm_server.patching.apply.missing_patches", lambda: ["0001"])
    with pytest.raises(SystemExit, match="2"):
        resolve()
    assert "glm-server patch apply" in capsys.readouterr().err


def test_a_failing_plugin_stops_the_process(sglang_plugin, monkeypatch):
    from glm_server.engine import plugin, registration

    def register_all(patched):
        registration.wrap({"sglang.srt.utils.moved_away": print})

    monkeypatch.setattr(registration, "register_all", register_all)
    with pytest.raises(SystemExit, match="plugin failed"):
        plugin.register()
    del registration.HookRegistry._hooks["sglang.srt.utils.moved_away"]
