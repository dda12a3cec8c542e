"""sglang's own argument resolution, which plain `sglang serve` runs too."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from glm_server.base.errors import Refusal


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


@pytest.fixture
def on_card(monkeypatch, sglang_plugin):
    """Stands in for what argument resolution asks of a GPU."""
    from sglang.srt.runtime_context import override_platform

    def install(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "NVIDIA RTX")
        monkeypatch.setattr(
            "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", lambda _: 97_887
        )
        facts = {f"is_sm{n}": capability[0] * 10 == n for n in (90, 100, 120)}
        overrides.enter_context(override_platform(is_cuda=True, **facts))
        return "--device", "cuda"

    with contextlib.ExitStack() as overrides:
        yield install


@pytest.mark.parametrize("capability", [(12, 0), (10, 0), (9, 0), (8, 6)])
@pytest.mark.parametrize("cache", ["auto", "bfloat16", "fp8_e4m3"])
def test_no_card_changes_the_backend_or_the_cache_layout(resolve, on_card, capability, cache):
    args = resolve(*on_card(capability), "--kv-cache-dtype", cache, "--tp", "2")
    expected = {
        "attention_backend": "sm120_sparse_mla",
        "kv_cache_dtype": cache,
        "page_size": 64,
        "dsa_prefill_backend": None,  # these two would choose the fp8 row's layout
        "dsa_decode_backend": None,
        "flashinfer_allreduce_fusion_backend": None,
        "moe_runner_backend": "auto",
    }
    assert {name: getattr(args, name) for name in expected} == expected
    graphs = args.cuda_graph_config
    assert (graphs.decode.backend, graphs.prefill.backend) == ("full", "disabled")


def test_plain_sglang_keeps_its_own_class_for_a_folder_unless_ours_is_named(
    resolve, on_card, tiny_safetensors
):
    ours = str(tiny_safetensors / "config.json"), "sm120_sparse_mla", "gguf"
    on_cpu = resolve(model=tiny_safetensors)
    card = on_card((9, 0))
    named = resolve(*card, "--attention-backend=sm120_sparse_mla", model=tiny_safetensors)
    for args in on_cpu, named:
        assert (args.model_path, args.attention_backend, args.load_format) == ours
    args = resolve(*card, model=tiny_safetensors)
    assert (args.model_path, args.attention_backend, args.load_format) == (
        str(tiny_safetensors),
        "dsa",
        "auto",
    )


def test_an_old_card_and_float32_are_refused_on_a_gpu(resolve, on_card, capsys):
    with pytest.raises(SystemExit, match="2"):
        resolve(*on_card((7, 5)), "--dtype", "float32")
    reasons = capsys.readouterr().err
    assert "SM75" in reasons
    assert "--dtype float32" in reasons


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
        (["--enable-return-routed-experts"], "does not work with glm-server's decoder"),
        (["--offload-group-size", "2"], "does not work with glm-server's decoder"),
        (["--json-model-override-args", '{"hidden_act": "gelu"}'], "cannot change hidden_act"),
        (["--fp4-gemm-backend", "marlin"], "does not work with glm-server's decoder"),
        (["--attention-backend", "torch_native"], "attends densely"),
        (["--attention-backend", "dsa"], "fuses wk and weights_proj"),
    ],
)
def test_refused(resolve, capsys, flags, phrase):
    with pytest.raises(SystemExit, match="2"):
        resolve(*flags)
    assert phrase in capsys.readouterr().err


def test_overrides_reach_our_decoder(sglang_plugin, tiny_file):
    from glm_server.engine.hooks.model_files import glm_model, with_overrides

    config = glm_model(str(tiny_file)).config
    rope = {"rope_type": "default", "rope_theta": 5.0}
    changed = with_overrides(config, {"num_experts_per_tok": 1, "rope_parameters": rope})
    assert (changed.num_experts_per_tok, changed.rope_theta) == (1, 5.0)
    with pytest.raises(Refusal, match="cannot change rope_type"):
        with_overrides(config, {"rope_parameters": {"rope_type": "yarn"}})


@pytest.mark.parametrize(
    ("running", "waiting", "is_refused"), [(0, 3, False), (0, 4, True), (2, 1, False), (2, 2, True)]
)
def test_a_burst_fills_the_running_places_before_the_queue(running, waiting, is_refused):
    from glm_server.engine.hooks.queue_limit import count_free_places

    scheduler = mock.Mock(
        max_running_requests=2, max_queued_requests=2, waiting_queue=[0] * waiting
    )
    scheduler.running_batch.reqs = [0] * running
    assert count_free_places(lambda *_: True, scheduler, None) == is_refused


def test_an_unpatched_sglang_names_the_command(resolve, monkeypatch, capsys):
    monkeypatch.setattr("glm_server.patching.apply.missing_patches", lambda: ["0001"])
    with pytest.raises(SystemExit, match="2"):
        resolve()
    assert "glm-server patch apply" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["Around", "Instead"])
def test_a_hook_whose_target_has_gone_stops_the_process(sglang_plugin, monkeypatch, kind):
    from glm_server.engine import plugin
    from glm_server.engine.hooks import kinds, registries

    hook = getattr(kinds, kind)("sglang.srt.utils.moved_away", print)
    monkeypatch.setattr(registries, "register_all", lambda patched: hook.install())
    with pytest.raises(SystemExit, match="plugin failed"):
        plugin.register()
    kinds.HookRegistry._hooks.pop(hook.target, None)


def test_no_target_is_wrapped_twice(sglang_plugin):
    """sglang would skip the second hook, and say nothing."""
    from glm_server.engine.hooks.kinds import Around
    from glm_server.engine.hooks.table import HOOKS

    targets = [hook.target for hooks in HOOKS.values() for hook in hooks if type(hook) is Around]
    assert len(targets) == len(set(targets))
