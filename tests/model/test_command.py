"""`python -m glm_server.model`, with no sglang, against transformers."""

import json
import subprocess
import sys

import pytest
import torch

from synthetic.tiny import TOP_K, VOCABULARY, mixed_model, prompt
from tests.support.agreement import fp32_errors, is_exact
from tests.support.servers import assert_refused

_WITHOUT_SGLANG = (
    "import runpy, sys; sys.modules.update(sglang=None, flashinfer=None, transformers=None);"
    "runpy.run_module('glm_server.model', run_name='__main__')"
)


def run(model, text, *flags):
    command = [sys.executable, "-c", _WITHOUT_SGLANG, model, "--device", "cpu", *flags]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8")


def errors(tiny, file, lengths, *flags):
    prompts = [prompt(length) for length in lengths]
    # As an editor on Windows saves it.
    result = run(file, f"\ufeff{json.dumps(prompts)}\r\n", "--dtype", "float32", *flags)
    assert result.returncode == 0, result.stderr
    scores = json.loads(result.stdout)
    assert [len(found) + 1 for found in scores] == list(lengths)
    pairs = zip(prompts, scores, strict=True)
    return torch.cat([fp32_errors(tiny, ids, found) for ids, found in pairs if found])


def test_prompts_of_many_lengths(tiny, tiny_file):
    assert is_exact(errors(tiny, tiny_file, (1, 2, TOP_K + 3, 66, 530)))


@pytest.mark.parametrize(
    "changes",
    [
        {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "norm_topk_prob": False},
        {"tie_word_embeddings": True, "n_shared_experts": 2},
    ],
    ids=["groups", "tied"],
)
def test_other_configurations(tmp_path, changes):
    tiny = mixed_model(("Q8_0",), **changes)
    assert is_exact(errors(tiny, tiny.write(tmp_path / "model.gguf"), (40,)))


def test_nvfp4_with_its_scales_everywhere(tmp_path):
    tiny = mixed_model(("NVFP4",))
    assert tiny.tensors["blk.1.ffn_gate_exps.scale"][0].shape == (4,)
    assert is_exact(errors(tiny, tiny.write(tmp_path / "model.gguf"), (40,)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[1, 2", "is not JSON"),
        ("[1, 2]", "not a list of prompts"),
        ("[[1], []]", "prompt 2: has 0 tokens"),
        (f"[[{VOCABULARY}]]", "is not a token id"),
    ],
)
def test_bad_prompts_are_refused(tiny_file, text, cause):
    assert_refused(run(tiny_file, text), cause)
