"""Checkpoints in safetensors: what is read from them, and what is refused."""

import json
import os
import shutil
import struct
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer

from glm_server.base.errors import Refusal, TransientRefusal
from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.safetensors.names import name_in_file
from glm_server.kernels.ops import load_ops
from glm_server.model.matrices import read_matrices
from glm_server.planning.placement import place, place_draft
from glm_server.planning.splits import check_drafting
from synthetic.quantized import FORMATS
from synthetic.safetensors_writer import quantized_model
from synthetic.tokenizer import build_tokenizer

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
EXPERT = "model.layers.1.mlp.experts.2.gate_proj"
KV_A = "model.layers.0.self_attn.kv_a_proj_with_mqa"


def slices_of(model, tp=1, rank=0):
    ops, placements = load_ops("torch"), place(model, tp, rank) + place_draft(model, tp, rank)
    for placement, matrices in read_matrices(placements, ops, torch.device("cpu"), int):
        for part, matrix in zip(placement.slices, matrices, strict=True):
            yield part, ops.dequantize(matrix, torch.float32)


@pytest.mark.parametrize(("tp", "rank"), [(1, 0), (2, 1), (3, 2), (4, 1)])
def test_every_slice_holds_what_other_libraries_decode(quantized, quantized_folder, tp, rank):
    types = set()
    for part, found in slices_of(open_model(quantized_folder), tp, rank):
        name, _ = name_in_file(part.tensor.name), types.add(part.tensor.type.name)
        names = [name.replace(".N.", f".{n}.") for n in range(len(part.tensor.matrices))]
        whole = torch.stack([quantized.values[it] for it in names])
        whole = whole.view(part.matrices_in_tensor, part.matrix_rows, -1)
        for index, values in enumerate(found):
            matrix, row, column = part.corner(index)
            expected = whole[matrix, row : row + len(values), column : column + values.shape[1]]
            # A global scale that divides is inverted first, which can change the last bit.
            tolerance = 3e-7 * any(it.global_scale_divides for it in part.tensor.matrices)
            torch.testing.assert_close(values[: len(expected)], expected, rtol=tolerance, atol=0)
    assert types == {"BF16", "F32", "NVFP4", "FP8", "MXFP8"}


@pytest.fixture(scope="module")
def source():
    return quantized_model(
        ["fp8"], ["nvfp4-modelopt"], num_hidden_layers=2, indexer_types=["full"] * 2
    )


@pytest.fixture(scope="module")
def original(source, tmp_path_factory):
    return source.write(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_tensors(source, tmp_path, dropped, added):
    kept = {name: it for name, it in source.tensors.items() if not name.startswith(dropped)}
    return replace(source, tensors=kept | added).write(tmp_path / "changed")


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def module(name, **parts):
    return {f"{name}.{suffix}": it for suffix, it in parts.items()}


@pytest.mark.parametrize(
    ("dropped", "added", "cause"),
    [
        (EXPERT, module(EXPERT, suh=zeros(1), trellis=zeros(1, dtype=torch.int16)), "are EXL3"),
        (EXPERT, {f"{EXPERT}.rank0.trellis": zeros(1)}, "are EXL3"),
        ((), {f"{EXPERT}.weight_scale.nvfp4_csf_fixed": zeros(1)}, "CSF-compressed"),
        (
            f"{EXPERT}.weight_scale",
            {f"{EXPERT}.weight_scale.csf32_bases": zeros(1)},
            "CSF-compressed",
        ),
        (EXPERT, module(EXPERT, weight_packed=zeros(512, 32, dtype=torch.int32)), "are int4"),
        (EXPERT, module(EXPERT, qweight=zeros(1), qzeros=zeros(1)), "are AWQ or GPTQ"),
        ((), module(EXPERT, weight_zero_point=zeros(1)), "are int4"),
        ((), module(EXPERT, pre_quant_scale=zeros(1)), "are AWQ"),
        (f"{KV_A}.weight_scale", {}, f"{KV_A}: the scales of its F8_E4M3 weight are missing"),
        (f"{EXPERT}.weight_scale_2", {}, f"{EXPERT}: its global scale is missing"),
        ((), module(KV_A, weight_scale_inv=torch.ones(4, 2)), r"fit no format.*\[4, 2\]"),
        (KV_A, module(KV_A, weight=torch.ones(512, 256)), rf"{KV_A}.weight has the shape \(512"),
        (KV_A, {}, f"{KV_A}.weight is missing"),
        (EXPERT, {}, f"{EXPERT}.weight is missing"),
        (EXPERT, module(EXPERT, **FORMATS["fp8"](512, 256)[0]), "FP8 .* another expert is NVFP4"),
        ((), module(KV_A, bias=torch.ones(576)), f"{KV_A}.bias has no place"),
        ((), {"model.layers.7.input_layernorm.weight": torch.ones(256)}, "layers.7.* has no place"),
    ],
)
def test_tensors_that_cannot_be_served_are_named(source, tmp_path, dropped, added, cause):
    with pytest.raises(Refusal, match=cause):
        open_model(with_tensors(source, tmp_path, dropped, added))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(
            ({"quantization_config": {"quant_method": it.lower()}}, f"are {it}")
            for it in ("EXL3", "AWQ", "GPTQ")
        ),
        ({"hybrid_tr3_tail": {}}, "are EXL3"),
        ({"quantization_config": {"layers": {"a": {"weight_scale_encoding": "csf"}}}}, "CSF"),
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "no scaling"),
        ({"indexer_types": ["shared", "full"]}, "the first full"),
        ({"rope_parameters": 5}, "config.json: malformed"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(Refusal, match=cause):
        open_model(folder)


def point_index_at(folder, path):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    edit(folder / INDEX, weight_map=weight_map | {"lm_head.weight": path})


def as_older_csf(folder):
    (folder / "config.json").rename(folder / "build-contract.json")


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda it: (it / SHARD).unlink(), f"{SHARD}: this file is missing"),
        (lambda it: (it / "config.json").unlink(), "config.json: this file is missing"),
        (lambda it: (it / "tokenizer.json").unlink(), "tokenizer.json: this file is missing"),
        (lambda it: os.truncate(it / SHARD, 100_000), "truncated: it has 100,000 bytes"),
        (lambda it: os.truncate(it / SHARD, 0), "truncated"),
        (lambda it: (it / SHARD).write_text(POINTER), f"{SHARD}: a Git LFS pointer"),
        (lambda it: (it / INDEX).write_text(POINTER), f"{INDEX}: a Git LFS pointer"),
        (lambda it: (it / "tokenizer.json").write_text(POINTER), "a Git LFS pointer"),
        (lambda it: (it / SHARD).write_bytes(struct.pack("<Q", 2) + b"[]"), "malformed"),
        (lambda it: point_index_at(it, f"../copy/{SHARD}"), "outside the checkpoint's folder"),
        (lambda it: point_index_at(it, str(it / SHARD)), "outside the checkpoint's folder"),
        (as_older_csf, "CSF-compressed"),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, cause):
    damage(folder)
    with pytest.raises(Refusal, match=cause):
        open_model(folder)


def test_a_shard_that_is_replaced_while_it_loads_is_noticed(folder):
    model = open_model(folder)
    shutil.copy(folder / SHARD, folder / "new").replace(folder / SHARD)
    with pytest.raises(TransientRefusal, match="changed while loading"):
        list(slices_of(model))


def test_a_nextn_block_that_cannot_be_read_stops_only_drafting(source, tmp_path):
    name = "model.layers.2.eh_proj"
    int8 = module(name, weight_packed=zeros(256, 128, dtype=torch.int32))
    model = open_model(with_tensors(source, tmp_path, name, int8))
    with pytest.raises(Refusal, match="in the NextN block, its weights are int4 or int8"):
        check_drafting(model, 1, 1)


def test_any_of_its_files_names_it_and_an_editor_may_have_saved_its_config(folder, original):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for path in folder, folder / SHARD, folder / "config.json":
        assert open_model(path).config == open_model(original).config


def test_the_vocabulary_comes_from_its_files(folder):
    expected = build_tokenizer()
    calibrated = Tokenizer.from_file(str(folder / "tokenizer.json"))
    calibrated.enable_truncation(3)
    calibrated.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.9, "top_k": 0}')
    vocabulary, text = open_model(folder).vocabulary, "<|user|>it's 1234567 <think>"
    assert vocabulary.build_tokenizer().encode(text).ids == expected.encode(text)
    end, *others = expected.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    assert vocabulary.stop_ids() == [end, 7, *others]
    assert (vocabulary.sampling, vocabulary.chat_template) == (
        {"top_p": 0.9},
        expected.chat_template,
    )
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", chat_template="older")
    assert open_model(folder).vocabulary.chat_template == "older"
