import contextlib
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_server.base.errors import Refusal
from glm_server.checkpoint.gguf.header import parse_header, read_header
from glm_server.checkpoint.gguf.model import check_model
from glm_server.checkpoint.gguf.split_files import join_headers
from glm_server.checkpoint.metadata import Strings
from glm_server.checkpoint.quant_types import GGUF_TYPES
from glm_server.demo.lines import DEMO_MODEL
from synthetic.gguf_writer import write_gguf

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
DEMO = DEMO_MODEL.read_bytes()
HEADER_BYTES = min(tensor.offset for tensor in read_header(DEMO_MODEL).tensors)

scalars = [
    st.text(min_size=1),
    st.integers(-(2**31), 2**31 - 1),
    st.booleans(),
    st.floats(width=32, allow_nan=False),
]
values = st.one_of(*scalars, *(st.lists(kind, min_size=1, max_size=5) for kind in scalars))
shapes = st.tuples(
    st.sampled_from(sorted(GGUF_TYPES)), st.lists(st.integers(1, 3), min_size=1, max_size=4)
)


def parse(data):
    return parse_header("model.gguf", len(data), lambda at, count: data[at : at + count])


def test_the_type_table_is_what_gguf_can_dequantize():
    floats = {gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16}
    known = {
        k.name: (k.value, *gguf.GGML_QUANT_SIZES[k]) for k in {*gguf.quants._type_traits, *floats}
    }
    assert {q.name: (q.id, q.block_weights, q.block_bytes) for q in GGUF_TYPES.values()} == known


@seeded
@given(
    st.dictionaries(st.text(min_size=1), values, max_size=6),
    st.lists(shapes, max_size=4),
    st.sampled_from([8, 32, 64, 4096]),
)
def test_it_reads_what_gguf_writes(tmp_path_factory, keys, tensors, alignment):
    encoded = {}
    for number, (name, (*outer, blocks)) in enumerate(tensors):
        shape = (*outer, blocks * GGUF_TYPES[name].block_bytes)
        encoded[f"t{number}"] = (
            np.full(shape, number + 1, np.uint8),
            gguf.GGMLQuantizationType[name],
        )
    keys = {f"x.{key}": value for key, value in keys.items()}
    general = {"general.architecture": "any", "general.alignment": alignment}
    path = write_gguf(tmp_path_factory.getbasetemp() / "drawn.gguf", general | keys, encoded)

    header, data = read_header(path), path.read_bytes()
    read = {k: list(v) if isinstance(v, tuple | Strings) else v for k, v in header.metadata.items()}
    assert read == general | keys
    for tensor, (name, (array, quant)) in zip(header.tensors, encoded.items(), strict=True):
        assert (tensor.name, tensor.type.id, tensor.shape[:-1]) == (name, quant, array.shape[:-1])
        assert data[tensor.offset : tensor.offset + tensor.bytes] == array.tobytes()


@seeded
@given(st.integers(0, HEADER_BYTES) | st.integers(0, len(DEMO) - 33))
def test_a_cut_anywhere_is_refused(length):
    with pytest.raises(Refusal):
        parse(DEMO[:length])


@settings(seeded, max_examples=600)
@given(st.integers(0, 1600) | st.integers(0, HEADER_BYTES), st.binary(min_size=1, max_size=8))
def test_damage_raises_nothing_but_a_refusal(offset, damage):
    data = DEMO[:offset] + damage + DEMO[offset + len(damage) :]
    with contextlib.suppress(Refusal):
        model = check_model(join_headers([parse(data)]))
        assert all(tensor.offset + tensor.bytes <= len(data) for tensor in model.tensors.values())


def key(name, body):
    return struct.pack("<Q", len(name)) + name + body


@pytest.mark.parametrize(
    ("tensors", "keys", "body", "phrase"),
    [
        (1 << 60, 0, b"", "tensor count"),
        (0, 1 << 60, b"", "key count"),
        (0, 1, struct.pack("<Q", 1 << 50), "string length"),
        (0, 1, key(b"a", struct.pack("<IIQ", 9, 0, 1 << 40)), "array length"),
        (0, 1, key(b"a", struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9), "nest"),
        (0, 1, key(b"a", struct.pack("<IIQQQ", 9, 8, 2, 1 << 62, 0)), "header is past"),
        (1, 0, key(b"t", struct.pack("<I", 9)), "dimension count"),
    ],
)
def test_limits_are_stated(tensors, keys, body, phrase):
    with pytest.raises(Refusal, match=f"{phrase}.* limit of"):
        parse(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body)
