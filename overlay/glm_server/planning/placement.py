"""Which slice of which tensor each rank holds. The loader and the planner both ask here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.header import TensorInfo
from glm_server.checkpoint.model import GgufModel
from glm_server.checkpoint.quant_types import round_up
from glm_server.checkpoint.tensor_table import has_split_expansion

_VOCABULARY_PADDING = 64  # sglang's


class Storage(Enum):
    PACKED = "packed"  # quantized as in the file; the target is a module
    DENSE = "dense"  # in the model's dtype; the target is a parameter
    FLOAT32 = "float32"  # a parameter whose rounding would flip a top-k choice
    ABSORBED = "absorbed"  # the key and value expansions, dense; the target is the attention


@dataclass(frozen=True)
class Slice:
    """Rows and columns of each matrix in a tensor. Rows past its end are padding."""

    tensor: TensorInfo
    rows: range
    columns: range
    stack: int = 1

    @property
    def matrix_rows(self) -> int:
        return math.prod(self.tensor.shape[:-1]) // self.stack

    @property
    def weights(self) -> int:
        return self.stack * len(self.rows) * len(self.columns)

    @property
    def file_bytes(self) -> int:
        return self.tensor.type.row_bytes(self.weights)


@dataclass(frozen=True)
class Placement:
    target: str  # a name in sglang's model
    storage: Storage
    slices: tuple[Slice, ...]  # joined along their rows


def place(
    model: GgufModel, tp: int = 1, rank: int = 0, layers: range | None = None
) -> list[Placement]:
    """What tensor-parallel `rank` of `tp` holds of `layers` (by default, all)."""
    config = model.config
    layers = range(config.num_hidden_layers) if layers is None else layers
    cut = _Cutter(model, tp, rank)
    placements = []
    if layers.start == 0:
        placements.append(cut.packed("model.embed_tokens", cut.vocabulary("token_embd.weight")))
    for layer in layers:
        placements += _layer(cut.within(layer), config, layer)
    if layers.stop == config.num_hidden_layers:
        placements.append(cut.parameter("model.norm.weight", "output_norm.weight"))
        if not config.tie_word_embeddings:
            placements.append(cut.packed("lm_head", cut.vocabulary("output.weight")))
        elif layers.start > 0:
            placements.append(cut.packed("lm_head", cut.vocabulary("token_embd.weight")))
    return placements


def place_draft(model: GgufModel, tp: int = 1, rank: int = 0) -> list[Placement]:
    """The NextN block, under the names of sglang's draft model. It shares embedding and head."""
    layer = model.config.num_hidden_layers
    cut = _Cutter(model, tp, rank, f"blk.{layer}.", "model.")
    names = {
        "enorm": "enorm",
        "hnorm": "hnorm",
        "eh_proj": "eh_proj",
        "shared_head.norm": "shared_head_norm",
    }
    own = [
        cut.parameter(f"{target}.weight", f"nextn.{name}.weight") for target, name in names.items()
    ]
    return [*own, *_layer(replace(cut, module="model.decoder."), model.config, layer)]


@dataclass(frozen=True)
class _Cutter:
    model: GgufModel
    tp: int
    rank: int
    block: str = ""
    module: str = ""

    def within(self, layer: int) -> _Cutter:
        return _Cutter(self.model, self.tp, self.rank, f"blk.{layer}.", f"model.layers.{layer}.")

    def share(self, size: int, start: int = 0) -> range:
        return range(start + size // self.tp * self.rank, start + size // self.tp * (self.rank + 1))

    def whole(self, name: str) -> Slice:
        tensor = self.model.tensors[self.block + name]
        stack = tensor.shape[0] if "_exps" in name else 1
        rows = math.prod(tensor.shape[:-1]) // stack
        return Slice(tensor, range(rows), range(tensor.shape[-1]), stack)

    def rows(self, name: str, part: int = 0, parts: int = 1) -> Slice:
        whole = self.whole(name)
        size = len(whole.rows) // parts
        return Slice(whole.tensor, self.share(size, part * size), whole.columns, whole.stack)

    def columns(self, name: str) -> Slice:
        whole = self.whole(name)
        return Slice(whole.tensor, whole.rows, self.share(len(whole.columns)), whole.stack)

    def vocabulary(self, name: str) -> Slice:
        whole = self.whole(name)
        padded = round_up(len(whole.rows), _VOCABULARY_PADDING)
        if padded % self.tp:
            padded = round_up(len(whole.rows), _VOCABULARY_PADDING * self.tp)
        return Slice(whole.tensor, self.share(padded), whole.columns)

    def packed(self, target: str, *slices: Slice) -> Placement:
        return Placement(self.module + target, Storage.PACKED, slices)

    def parameter(self, target: str, name: str, storage: Storage = Storage.DENSE) -> Placement:
        return Placement(self.module + target, storage, (self.whole(name),))


def _layer(cut: _Cutter, config: ModelConfig, layer: int) -> Iterator[Placement]:
    yield cut.parameter("input_layernorm.weight", "attn_norm.weight")
    yield cut.parameter("post_attention_layernorm.weight", "ffn_norm.weight")
    yield from _attention(cut)
    if config.runs_indexer(layer):
        yield from _indexer(cut)
    if layer < config.first_k_dense_replace:
        yield from _feed_forward(cut, "mlp", "")
        return
    yield cut.parameter("mlp.gate.weight", "ffn_gate_inp.weight", Storage.FLOAT32)
    yield cut.parameter("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", Storage.FLOAT32)
    yield from _feed_forward(cut, "mlp.experts", "_exps")
    if config.n_shared_experts:
        yield from _feed_forward(cut, "mlp.shared_experts", "_shexp")


def _attention(cut: _Cutter) -> Iterator[Placement]:
    latents = cut.whole("attn_q_a.weight"), cut.whole("attn_kv_a_mqa.weight")
    yield cut.packed("self_attn.fused_qkv_a_proj_with_mqa", *latents)
    yield cut.parameter("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight")
    yield cut.parameter("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight")
    yield cut.packed("self_attn.q_b_proj", cut.rows("attn_q_b.weight"))
    halves = ("k", "v") if has_split_expansion(cut.block, cut.model.tensors) else ("kv",)
    expansions = tuple(cut.rows(f"attn_{half}_b.weight") for half in halves)
    yield Placement(f"{cut.module}self_attn", Storage.ABSORBED, expansions)
    yield cut.packed("self_attn.o_proj", cut.columns("attn_output.weight"))


def _indexer(cut: _Cutter) -> Iterator[Placement]:
    yield cut.packed("self_attn.indexer.wq_b", cut.whole("indexer.attn_q_b.weight"))
    yield cut.packed("self_attn.indexer.wk", cut.whole("indexer.attn_k.weight"))
    for target, name in (
        ("k_norm.weight", "k_norm.weight"),
        ("k_norm.bias", "k_norm.bias"),
        ("weights_proj.weight", "proj.weight"),
    ):
        yield cut.parameter(f"self_attn.indexer.{target}", f"indexer.{name}", Storage.FLOAT32)


def _feed_forward(cut: _Cutter, module: str, suffix: str) -> Iterator[Placement]:
    fused = f"ffn_gate_up{suffix}.weight"
    if cut.block + fused in cut.model.tensors:
        gate, up = cut.rows(fused, 0, 2), cut.rows(fused, 1, 2)
    else:
        gate, up = cut.rows(f"ffn_gate{suffix}.weight"), cut.rows(f"ffn_up{suffix}.weight")
    yield cut.packed(f"{module}.gate_up_proj", gate, up)
    yield cut.packed(f"{module}.down_proj", cut.columns(f"ffn_down{suffix}.weight"))
