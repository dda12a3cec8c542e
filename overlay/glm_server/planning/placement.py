"""Which slice of which tensor each rank holds. The loader and the planner both ask here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.model import Checkpoint
from glm_server.checkpoint.quant_types import QUANT_TYPES, QuantType, round_up
from glm_server.checkpoint.scales import scale_of
from glm_server.checkpoint.tensor_table import has_split_expansion
from glm_server.checkpoint.tensors import TensorInfo
from glm_server.planning.partition import expert_pieces, heads_of_rank, partition, width_unit

_VOCABULARY_PADDING = 64  # sglang pads the vocabulary to a multiple of this


class Storage(Enum):
    PACKED = "packed"  # quantized as in the file
    FLOAT32 = "float32"  # norms, and weights that feed a top-k, whose choice rounding could change
    # Dequantized to the model's dtype, since quantized blocks cannot be transposed.
    TRANSPOSED = "transposed"


@dataclass(frozen=True)
class Slice:
    """The same rows and columns of some of a tensor's stacked matrices.

    Rows past a matrix's end are padding.
    """

    tensor: TensorInfo
    rows: range
    columns: range
    matrices: range = range(1)
    matrices_in_tensor: int = 1
    scale: TensorInfo | None = None  # one factor for the tensor, or one for each of its matrices
    # If each matrix is cut into `pieces`, `matrices` counts pieces. Each piece starts `piece_rows`
    # and `piece_columns` after the one before.
    pieces: int = 1
    piece_rows: int = 0
    piece_columns: int = 0

    def corner(self, index: int) -> tuple[int, int, int]:
        """Where this slice's `index`-th matrix starts in the tensor: (matrix, row, column)."""
        matrix, piece = divmod(self.matrices[index], self.pieces)
        row, column = piece * self.piece_rows, piece * self.piece_columns
        return matrix, self.rows.start + row, self.columns.start + column

    @property
    def stack(self) -> int:
        return len(self.matrices)

    @property
    def matrix_rows(self) -> int:
        return math.prod(self.tensor.shape[:-1]) // self.matrices_in_tensor

    @property
    def weights(self) -> int:
        return self.stack * len(self.rows) * len(self.columns)

    @property
    def file_bytes(self) -> int:
        return self.tensor.type.row_bytes(self.weights)


@dataclass(frozen=True)
class Placement:
    target: str  # a field of the model
    storage: Storage
    slices: tuple[Slice, ...]  # one, or a gate, an up and a down


def float_type(item_bytes: int) -> QuantType:
    return QUANT_TYPES["F32" if item_bytes == 4 else "BF16"]


def place(
    model: Checkpoint, tp: int = 1, rank: int = 0, layers: range | None = None
) -> list[Placement]:
    """What tensor-parallel `rank` of `tp` holds of `layers` (by default, all)."""
    config = model.config
    layers = range(config.num_hidden_layers) if layers is None else layers
    cut = _Cutter(model, tp, rank)
    placements = []
    if layers.start == 0:
        placements.append(cut.packed("embedding", cut.vocabulary("token_embd.weight")))
    for layer in layers:
        placements += _layer(replace(cut, block=f"blk.{layer}.", prefix=f"{layer}."), config, layer)
    if layers.stop == config.num_hidden_layers:
        placements.append(cut.floats("norm", "output_norm.weight"))
        if not config.tie_word_embeddings:
            placements.append(cut.packed("head", cut.vocabulary("output.weight")))
        elif layers.start > 0:
            placements.append(cut.packed("head", cut.vocabulary("token_embd.weight")))
    return placements


def place_draft(model: Checkpoint, tp: int = 1, rank: int = 0) -> list[Placement]:
    """The NextN block. It shares the embedding and the head."""
    layer = model.config.num_hidden_layers
    cut = _Cutter(model, tp, rank, f"blk.{layer}.")
    return [
        cut.floats("own.embedding_norm", "nextn.enorm.weight"),
        cut.floats("own.hidden_norm", "nextn.hnorm.weight"),
        cut.packed("own.projection", cut.whole("nextn.eh_proj.weight")),
        cut.floats("own.norm", "nextn.shared_head_norm.weight"),
        *_layer(replace(cut, prefix="layer."), model.config, layer),
    ]


@dataclass(frozen=True)
class _Cutter:
    model: Checkpoint
    tp: int
    rank: int
    block: str = ""  # the prefix of tensor names in the file
    prefix: str = ""  # the prefix of `Placement.target`

    def whole(self, name: str) -> Slice:
        tensor = self.model.tensors[self.block + name]
        stack = tensor.shape[0] if "_exps" in name else 1
        rows = math.prod(tensor.shape[:-1]) // stack
        scale = scale_of(tensor.name, self.model.tensors)
        return Slice(tensor, range(rows), range(tensor.shape[-1]), range(stack), stack, scale)

    def rows(self, name: str, rows: range) -> Slice:
        return replace(self.whole(name), rows=rows)

    def columns(self, name: str, columns: range) -> Slice:
        return replace(self.whole(name), columns=columns)

    def of_heads(self, size: int) -> range:
        """This rank's part of a dimension that has `size` for each head."""
        own = heads_of_rank(self.model, self.block, self.tp, self.rank)
        return range(own.start * size, own.stop * size)

    def heads(self, name: str) -> Slice:
        whole, heads = self.whole(name), self.model.config.num_attention_heads
        rows = range(len(whole.rows) // heads)
        return replace(whole, rows=rows, matrices=self.of_heads(1), matrices_in_tensor=heads)

    def vocabulary(self, name: str) -> Slice:
        whole = self.whole(name)
        padded = round_up(len(whole.rows), _VOCABULARY_PADDING)
        if padded % self.tp:
            padded = round_up(len(whole.rows), _VOCABULARY_PADDING * self.tp)
        return replace(whole, rows=partition(padded, 1, self.tp, self.rank))

    def packed(self, target: str, *slices: Slice) -> Placement:
        return Placement(self.prefix + target, Storage.PACKED, slices)

    def floats(self, target: str, name: str) -> Placement:
        return Placement(self.prefix + target, Storage.FLOAT32, (self.whole(name),))


def _layer(cut: _Cutter, config: ModelConfig, layer: int) -> Iterator[Placement]:
    yield from _attention(cut)
    if config.runs_indexer(layer):
        yield from _indexer(cut)
    yield cut.floats("feed_forward.norm", "ffn_norm.weight")
    if layer < config.first_k_dense_replace:
        yield from _feed_forward(cut, "shared", "")
        return
    yield cut.floats("feed_forward.router", "ffn_gate_inp.weight")
    yield cut.floats("feed_forward.router_bias", "exp_probs_b.bias")
    yield from _feed_forward(cut, "experts", "_exps")
    if config.n_shared_experts:
        yield from _feed_forward(cut, "shared", "_shexp")


def _attention(cut: _Cutter) -> Iterator[Placement]:
    yield cut.floats("attention.norm", "attn_norm.weight")
    yield cut.packed("attention.q_a", cut.whole("attn_q_a.weight"))
    yield cut.packed("attention.kv_a", cut.whole("attn_kv_a_mqa.weight"))
    yield cut.floats("attention.q_a_norm", "attn_q_a_norm.weight")
    yield cut.floats("attention.kv_a_norm", "attn_kv_a_norm.weight")
    config = cut.model.config
    queries = cut.of_heads(config.qk_nope_head_dim + config.qk_rope_head_dim)
    yield cut.packed("attention.q_b", cut.rows("attn_q_b.weight", queries))
    if has_split_expansion(cut.block, cut.model.tensors):
        yield cut.packed("attention.k_b", cut.heads("attn_k_b.weight"))
        yield cut.packed("attention.v_b", cut.heads("attn_v_b.weight"))
    else:
        both, size = cut.heads("attn_kv_b.weight"), config.qk_nope_head_dim
        keys = replace(both, rows=both.rows[:size])
        yield Placement(f"{cut.prefix}attention.k_b", Storage.TRANSPOSED, (keys,))
        yield cut.packed("attention.v_b", replace(both, rows=both.rows[size:]))
    values = cut.of_heads(config.v_head_dim)
    yield cut.packed("attention.output", cut.columns("attn_output.weight", values))


def _indexer(cut: _Cutter) -> Iterator[Placement]:
    yield cut.packed("indexer.q_b", cut.whole("indexer.attn_q_b.weight"))
    yield cut.packed("indexer.k", cut.whole("indexer.attn_k.weight"))
    yield cut.floats("indexer.k_norm", "indexer.k_norm.weight")
    yield cut.floats("indexer.k_bias", "indexer.k_norm.bias")
    yield cut.floats("indexer.head_weights", "indexer.proj.weight")


def _feed_forward(cut: _Cutter, field: str, suffix: str) -> Iterator[Placement]:
    gate, up, fused, down = (f"ffn_{it}{suffix}.weight" for it in ("gate", "up", "gate_up", "down"))
    width, unit = len(cut.whole(down).columns), width_unit(cut.model, cut.block + down, cut.tp)
    pieces = expert_pieces(cut.model, cut.block, cut.tp) if field == "experts" else None
    if not (own := range(unit) if pieces else partition(width, unit, cut.tp, cut.rank)):
        return
    if cut.block + fused in cut.model.tensors:
        parts = [cut.rows(fused, own), cut.rows(fused, range(width + own.start, width + own.stop))]
    else:
        parts = [cut.rows(gate, own), cut.rows(up, own)]
    last = cut.columns(down, own)
    if pieces:
        dealt = range(cut.rank, last.stack * pieces, cut.tp)
        parts = [replace(it, matrices=dealt, pieces=pieces, piece_rows=unit) for it in parts]
        last = replace(last, matrices=dealt, pieces=pieces, piece_columns=unit)
    yield cut.packed(f"feed_forward.{field}", *parts, last)
