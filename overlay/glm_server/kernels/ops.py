"""The operations that the engine needs, and the choice between their two implementations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from glm_server.checkpoint.quant_types import QuantType
from glm_server.kernels.matrix import PackedMatrix

Kind = Literal["triton", "torch"]


class Ops(Protocol):
    """T counts tokens and may be 0. Activations are bf16, fp16 or fp32; fp32 stays fp32."""

    def allocate(
        self, quant: QuantType, stack: int, rows: int, columns: int, device: torch.device | str
    ) -> PackedMatrix:
        """`stack` matrices of zeros."""

    def fill(self, matrix: PackedMatrix, first_matrix: int, first_row: int, blocks: Tensor) -> None:
        """Copy in the file's bytes: uint8 [matrices, rows, row bytes], on the matrix's device."""

    def dequantize(self, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
        """[stack, rows, columns]."""

    def embed(self, ids: Tensor, matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
        """The rows `ids`, as [T, columns]."""

    def linear(self, x: Tensor, parts: Sequence[PackedMatrix]) -> Tensor:
        """x times each part's transpose, side by side. Parts may differ in type."""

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
    ) -> Tensor:
        """`scale` times the weighted sum of each token's experts. An id of -1 adds nothing."""

    def store_latent(self, cache: Tensor, slots: Tensor, latent: Tensor, rope: Tensor) -> None:
        """Write [T, 512] and [T, 64] to the attention cache (see `caches`)."""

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
        """LayerNorm [T, 128], rotate its first 64 in interleaved pairs, and write it."""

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


@functools.cache
def load_ops(kind: Kind) -> Ops:
    """Triton is interpreted if TRITON_INTERPRET=1 was set before its first import."""
    if kind == "torch":
        from glm_server.kernels import reference

        return reference
    if kind == "triton":
        from glm_server.kernels import triton_ops

        return triton_ops
    raise ValueError(f"no kernels of kind {kind!r}")
