import dataclasses

import pytest

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.model import check_model
from glm_server.checkpoint.gguf.split_files import read_set
from glm_server.checkpoint.local import open_model
from synthetic.tokenizer import build_tokenizer

GLM_52_INDEXERS = [0, 1, *range(2, 78, 4)]


def indexers(model):
    return [layer for layer, kind in enumerate(model.config.indexer_types) if kind == "full"]


@pytest.fixture(scope="module")
def glm_52(hollow):
    return read_set(hollow)


def test_the_config_is_that_of_transformers(tiny, tiny_file, tiny_safetensors):
    config = open_model(tiny_file).config
    expected = tiny.oracle.config.to_dict()
    shared = {key: value for key, value in config.as_transformers().items() if key in expected}
    assert len(shared) > 30
    assert shared == {key: expected[key] for key in shared} | {
        "architectures": ["GlmMoeDsaForCausalLM"]
    }
    assert open_model(tiny_safetensors).config == config


@pytest.mark.parametrize("text", ["Hello!", "<|user|>it's 1234567\n\n <think>中é", "  a  b\t", ""])
def test_the_tokenizer_comes_from_the_file(tiny_file, text):
    tokenizer = open_model(tiny_file).vocabulary.build_tokenizer()
    ids = tokenizer.encode(text).ids
    assert ids == build_tokenizer().encode(text)
    assert tokenizer.decode(ids) == text.replace("<|user|>", "")


def test_all_three_stop_tokens_even_when_the_file_states_one(glm_52):
    assert check_model(glm_52).vocabulary.stop_ids() == [154_877, 154_878, 154_879]


def test_copied_indexers_do_not_hide_glm_52s_sharing(glm_52):
    model = check_model(glm_52)
    assert indexers(model) == GLM_52_INDEXERS
    assert len(model.tensors) == 1809
    assert "reuses" in model.skipped["blk.3.indexer.proj.weight"]
    assert "NextN" in model.skipped["blk.78.attn_norm.weight"]


def test_a_shorter_context_means_glm_5_where_every_layer_indexes(glm_52):
    metadata = glm_52.metadata | {"glm-dsa.context_length": 202_752}
    assert indexers(check_model(dataclasses.replace(glm_52, metadata=metadata))) == [*range(78)]


def test_absent_indexers_prove_sharing(glm_52):
    tensors = {k: v for k, v in glm_52.tensors.items() if not k.startswith("blk.5.indexer")}
    model = check_model(dataclasses.replace(glm_52, tensors=tensors))
    assert indexers(model) == [layer for layer in range(78) if layer != 5]


def test_the_key_decides_and_the_user_overrides_it(glm_52):
    flags = tuple(layer % 26 == 0 for layer in range(78))
    keyed = dataclasses.replace(
        glm_52, metadata=glm_52.metadata | {"glm-dsa.attention.indexer.types": flags}
    )
    assert indexers(check_model(keyed)) == [0, 26, 52]
    assert indexers(check_model(keyed, "FS" + "F" * 2 + "S" * 74)) == [0, 2, 3]
    assert len(indexers(check_model(keyed, "none"))) == 78


@pytest.mark.parametrize(
    ("layout", "phrase"), [("FS", "not a layout"), ("FFFS", "no indexer tensors")]
)
def test_an_impossible_override(tiny_file, layout, phrase):
    with pytest.raises(Refusal, match=phrase):
        open_model(tiny_file, layout)


def test_any_shard_or_the_folder_names_the_set(tiny_file):
    shards = sorted(tiny_file.parent.glob("*.gguf"))
    for path in (*shards, tiny_file.parent):
        assert open_model(path).files == tuple(map(str, shards))


def test_shards_that_are_links_to_a_caches_blobs(tiny_file, tmp_path):
    for number, shard in enumerate(tiny_file.parent.glob("*.gguf")):
        (tmp_path / f"blob{number}").hardlink_to(shard)
        (tmp_path / shard.name).symlink_to(f"blob{number}")
    assert open_model(tmp_path / tiny_file.name).config == open_model(tiny_file).config


def test_unknown_keys_and_another_alignment(tiny, tiny_file, tmp_path):
    extra = {"general.alignment": 4096, "glm-dsa.from.the.future": [1.5], "quantize.by": "x"}
    path = dataclasses.replace(tiny, metadata=tiny.metadata | extra).write(tmp_path / "a.gguf")
    model = open_model(path)
    assert model.config == open_model(tiny_file).config
    norm = model.tensors["output_norm.weight"]
    assert path.read_bytes()[norm.offset :][: norm.bytes] == tiny.tensors[norm.name][0].tobytes()
