"""The operations that the model needs, and the choice between their two implementations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import FeedForward, PackedMatrix
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.slot_table import SlotTable

Kind = Literal["triton", "torch"]


class Ops(Protocol):
    """T counts tokens and may be 0. Activations are bf16; the reference also takes fp32."""

    def allocate(
        self, quant: QuantType, stack: int, rows: int, columns: int, device: torch.device | str
    ) -> PackedMatrix:
        """`stack` matrices of zeros."""

    def fill(self, matrix: PackedMatrix, first_matrix: int, first_row: int, blocks: Tensor) -> None:
        """Copy in the file's bytes: uint8 [matrices, rows, row bytes], on the matrix's device."""

    def dequantize(self, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
        """[stack, rows, columns]."""

    def prefetch(self, weights: Tensor) -> None:
        """A hint that they will soon be read."""

    def embed(self, ids: Tensor, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
        """The rows `ids`, as [T, columns]. An id outside the matrix gives zeros."""

    def linear(self, x: Tensor, parts: Sequence[PackedMatrix]) -> Tensor:
        """x times each part's transpose, side by side. Parts may differ in type."""

    def per_head(self, x: Tensor, stack: PackedMatrix) -> Tensor:
        """[T, H, columns] to [T, H, rows]: each head times the transpose of its own matrix."""

    def add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        projection: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The RMS norm of x + residual; that sum; and the norm times `projection`'s transpose.

        `projection` and its product are fp32, since they feed a top-k that rounding would flip.
        """

    def route(self, logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their weights. `bias` sways only the choice.

        If the rule deals out pieces, each expert becomes this rank's pieces of it, padded with -1.
        """

    def gated_mlp(
        self, x: Tensor, gate: PackedMatrix, up: PackedMatrix, down: PackedMatrix
    ) -> Tensor:
        """down(silu(gate x) * up x)."""

    def experts(
        self,
        x: Tensor,
        gate: PackedMatrix,
        up: PackedMatrix,
        down: PackedMatrix,
        expert_ids: Tensor,
        expert_weights: Tensor,
        scale: float,
        shared: FeedForward | None = None,
    ) -> Tensor:
        """`scale` times the weighted sum of each token's experts, plus the `shared` one.

        An id of -1 adds nothing.
        """

    def admit_experts(
        self, expert_ids: Tensor, slots: Tensor, table: SlotTable, evicts: bool, spills: bool
    ) -> tuple[Tensor, Tensor]:
        """Looks the experts up. A token whose cache slot is 0 is padding, and asks for none.

        With `evicts`, missing experts take the least recently used slots that this step does not
        need, lowest ids first. Returns the ids as slots, or with `spills` as indices into the
        staging buffer. Also returns three lists of copies (see `slot_table`), each a count and
        then (from, to) pairs.
        """

    def copy_experts(
        self, copies: Tensor, source: Tensor, target: Tensor, sizes: tuple[int, ...]
    ) -> None:
        """One list from `admit_experts`, between buffers of bytes. `source` may be pinned RAM."""

    def split_latents(
        self,
        latents: Tensor,
        norms: tuple[Tensor, Tensor],
        eps: float,
        cos_sin: Tensor,
        positions: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """A row is the query's latent, the key's 512 and 64 for rope. Returns the first, normed.

        The second is normed and the third rotated, and both are written to the attention cache.
        Slot 0 is padding, and skipped.
        """

    def store_index_keys(
        self,
        cache: Tensor,
        slots: Tensor,
        keys: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
    ) -> None:
        """LayerNorm [T, 128], rotate its first 64 in interleaved pairs, and write it likewise."""

    def select_keys(
        self,
        queries: Tensor,
        head_weights: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        cache: Tensor,
        slot_table: Tensor,
        requests: Tensor,
        max_length: int,
        topk: int,
    ) -> Tensor:
        """Each token's best positions up to its own: int32 [T, topk], ascending, padded with -1.

        Ties go to the lowest position. Against an fp8 cache the queries are rounded to fp8 too.
        `max_length` is an upper bound on positions + 1.
        """

    def locate(self, selection: Tensor, slot_table: Tensor, requests: Tensor) -> Tensor:
        """The cache slots of the selected positions; -1 stays."""

    def sparse_attention(
        self, q_latent: Tensor, q_rope: Tensor, cache: Tensor, slots: Tensor, scale: float
    ) -> Tensor:
        """Attention of [T, H, 512] and [T, H, 64] over `slots`. A row of only -1 gives zeros."""

    def attend(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        cache: Tensor,
        slots: Tensor,
        scale: float,
        values: PackedMatrix,
    ) -> Tensor:
        """Rope on `q_rope`, `sparse_attention`, and `per_head` with `values`."""

    def shard_rows_of(self, slots: Tensor, shard: int, shards: int) -> Tensor:
        """Each token's `slots` that `shard` holds, as rows of its cache, then -1 for the rest."""

    def attend_partial(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cos_sin: Tensor,
        positions: Tensor,
        cache: Tensor,
        slots: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Rope and `sparse_attention`; and fp32 [T, H], the base-2 log of each result's weight."""

    def merge_heads(self, parts: Tensor, log_sums: Tensor, values: PackedMatrix) -> Tensor:
        """`per_head` of the weighted mean of [T, H, parts, 512], as from `attend_partial`."""


@functools.cache
def load_ops(kind: Kind) -> Ops:
    if kind == "torch":
        from glm_server.kernels import reference

        return reference
    if kind == "triton":
        from glm_server.kernels import triton

        return triton
    raise ValueError(f"no kernels of kind {kind!r}")
