import shutil

import numpy as np
import pytest
import torch

from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import open_model
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.checkpoint.tensors import TensorInfo
from glm_server.demo.lines import DEMO_MODEL
from glm_server.kernels.ops import load_ops
from glm_server.model import disk_reader
from glm_server.model.loading import Loader
from glm_server.planning.kernel_memory import PACKED_ROWS
from glm_server.planning.placement import Slice

STORED = np.random.default_rng(0).integers(0, 256, (5, 200, 4 * 34), dtype=np.uint8)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def tensor(tmp_path):
    (tmp_path / "file").write_bytes(bytes(96) + STORED.tobytes())
    return TensorInfo("t", (5, 200, 128), QUANT_TYPES["Q8_0"], str(tmp_path / "file"), 96)


@pytest.mark.parametrize("chunk_bytes", [100, 10_000, 60_000, 1 << 20])
@pytest.mark.parametrize(
    ("rows", "blocks"),
    [((0, 200), (0, 4)), ((100, 200), (0, 4)), ((0, 200), (1, 3)), ((128, 256), (0, 4))],
)
def test_the_chunks_make_up_the_slice(tensor, monkeypatch, chunk_bytes, rows, blocks):
    monkeypatch.setattr(disk_reader, "CHUNK_BYTES", chunk_bytes)
    chunks = list(
        disk_reader.chunks_of(
            Slice(tensor, range(*rows), range(32 * blocks[0], 32 * blocks[1]), range(1, 5), 5)
        )
    )
    expected = STORED[1:, slice(*rows), 34 * blocks[0] : 34 * blocks[1]]
    joined = np.full(expected.shape, -1)
    for chunk, data in zip(chunks, disk_reader.stream(chunks, DEVICE), strict=True):
        assert chunk.rows.start % PACKED_ROWS == 0
        joined[np.ix_(chunk.matrices, chunk.rows)] = data.cpu().numpy()
    assert (joined == expected).all()


def test_a_file_that_shrinks_is_named(tensor, tmp_path):
    (tmp_path / "file").write_bytes(bytes(1000))
    chunks = disk_reader.chunks_of(Slice(tensor, range(200), range(128), range(5), 5))
    with pytest.raises(Refusal, match="shrank"):
        list(disk_reader.stream(chunks, DEVICE))


def test_a_file_that_is_replaced_after_its_header_was_read_is_refused(tmp_path):
    model = open_model(shutil.copy(DEMO_MODEL, tmp_path / "m.gguf"))
    (tmp_path / "other").write_bytes(bytes(DEMO_MODEL.stat().st_size))
    (tmp_path / "other").rename(tmp_path / "m.gguf")
    with pytest.raises(Refusal, match="changed while loading"):
        Loader(model, load_ops("torch"), DEVICE, torch.bfloat16, 64).decoder()
