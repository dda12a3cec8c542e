import json
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")
_COSTLY = "demo", "scripted", "two_ranks", "team", "sglang_plugin"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a server, or an import of sglang, go to one process."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        shared = [name for name in _COSTLY if name in item.fixturenames]
        if shared:
            owner = item._fixtureinfo.name2fixturedefs[shared[0]][-1].baseid
            item.add_marker(pytest.mark.xdist_group(f"{shared[0]}-{Path(owner).stem}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu_path") and "SIMCARD_HOSTS" not in os.environ:
        pytest.fail("this test needs simulated cards; run pytest through `just simulate`")


# Imports stay inside the fixtures, since most tests need neither transformers nor sglang.
@pytest.fixture(scope="session")
def tiny():
    from synthetic.tiny import mixed_model

    return mixed_model()


@pytest.fixture(scope="session")
def tiny_file(tiny, tmp_path_factory):
    """A split set, in a folder with a space in its name and another model's config beside it."""
    folder = tmp_path_factory.mktemp("tiny") / "my models"
    folder.mkdir()
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).write_text('{"model_type": "llama", "eos_token_id": 7}')
    return tiny.write(folder / "tiny.gguf", tensors_per_shard=30)


@pytest.fixture(scope="session")
def tiny_safetensors(tiny, tmp_path_factory):
    import copy

    from synthetic.tokenizer import build_tokenizer

    folder = tmp_path_factory.mktemp("safetensors")
    model = copy.deepcopy(tiny.oracle)
    # The published configs state these, and transformers' class does not.
    stated = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    model.config.update(stated | {"rope_interleave": True, "indexer_rope_interleave": True})
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quantized():
    from synthetic.safetensors_writer import quantized_model

    return quantized_model()


@pytest.fixture(scope="session")
def quantized_folder(quantized, tmp_path_factory):
    """Every format of safetensors in one model. Its config and its code must both be ignored."""
    folder = quantized.write(tmp_path_factory.mktemp("quantized") / "my model")
    claims = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*"]}
    code = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    stated = {
        "quantization_config": claims,
        "auto_map": code,
        "index_share_for_mtp_iteration": True,
    }
    (folder / "config.json").write_text(json.dumps(quantized.metadata | stated))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": claims}))
    (folder / "code.py").write_text("import os; os.abort()")
    return folder


@pytest.fixture(scope="session")
def hollow_nvfp4(tmp_path_factory):
    from synthetic.hollow_safetensors import write_hollow_nvfp4

    return write_hollow_nvfp4(tmp_path_factory.mktemp("hollow-nvfp4"))


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    from synthetic.hollow import write_hollow

    return write_hollow(tmp_path_factory.mktemp("hollow"))


@pytest.fixture(scope="session")
def sglang_plugin():
    """sglang in this process, with the overlay registered."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
