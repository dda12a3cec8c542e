"""Quant methods that run sglang's layers on packed GGUF weights.

They create no weights: types differ from tensor to tensor, so the loader sets `layer.matrices`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import (
    FusedMoEMethodBase,
    LinearMethodBase,
    QuantizationConfig,
)
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.models import deepseek_v2
from torch import Tensor

from glm_server.engine.device_ops import ops
from glm_server.kernels.ops import PackedMatrix
from glm_server.settings import OLDEST_CAPABILITY


class PackedLinear(LinearMethodBase):
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        layer.matrix_shape = (1, sum(output_partition_sizes), input_size_per_partition)
        layer.activation_dtype = params_dtype
        # The model looks at this to learn that the layer is neither int8 nor fp8.
        layer.qweight = torch.empty(0, dtype=torch.uint8)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = ops().linear(x, layer.matrices)
        return product if bias is None else product + bias

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return ops().embed(ids, layer.matrices[0], layer.activation_dtype)


def fuse_feed_forwards(model: torch.nn.Module) -> None:
    """Runs gate, up, SiLU and down of each dense layer and shared expert as one op."""
    for module in model.modules():
        # sglang sums across ranks after the block, or else inside its down projection.
        if isinstance(module, deepseek_v2.DeepseekV2MLP) and not module.down_proj.reduce_results:
            matrices = (*module.gate_up_proj.matrices, *module.down_proj.matrices)
            module.forward = functools.partial(_feed_forward, matrices)


def _feed_forward(matrices: tuple[PackedMatrix, ...], x: Tensor, *_: Any, **__: Any) -> Tensor:
    return ops().gated_mlp(x, *matrices)


class PackedExperts(FusedMoEMethodBase):
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        **_: Any,
    ) -> None:
        width = intermediate_size_per_partition
        layer.gate_up_proj, layer.down_proj = torch.nn.Module(), torch.nn.Module()
        layer.gate_up_proj.matrix_shape = (num_experts, 2 * width, hidden_size)
        layer.down_proj.matrix_shape = (num_experts, hidden_size, width)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        # On CUDA the model leaves this factor to the experts; elsewhere it applies it itself.
        self._scale = moe_runner_config.routed_scaling_factor if deepseek_v2._is_cuda else 1.0

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        (gate, up), (down,) = layer.gate_up_proj.matrices, layer.down_proj.matrices
        x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
        routed = ops().experts(x, gate, up, down, chosen.topk_ids, chosen.topk_weights, self._scale)
        return StandardCombineInput(hidden_states=routed)


class PackedConfig(QuantizationConfig):
    def get_name(self) -> str:
        return "glm_server_gguf"

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase | VocabParallelEmbedding):
            return PackedLinear()
        return PackedExperts() if isinstance(layer, FusedMoE) else None

    def can_fuse_shared_expert(self) -> bool:
        return False  # its types differ from the routed experts'

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_CAPABILITY[0] * 10 + OLDEST_CAPABILITY[1]

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PackedConfig:
        return cls()
