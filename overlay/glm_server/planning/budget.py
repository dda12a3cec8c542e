"""What one GPU of a pipeline stage spends its memory on."""

from __future__ import annotations

from dataclasses import dataclass

from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.dimensions import LATENT, ROPE
from glm_server.checkpoint.model import Checkpoint
from glm_server.planning.geometry import PAGE, index_key_bytes, latent_bytes, shard_page
from glm_server.planning.kernel_memory import INDEXER_SCRATCH_BYTES, MATMUL_SCRATCH_BYTES
from glm_server.planning.offload import Offload, offloaded_layers
from glm_server.planning.sizes import GIB
from glm_server.planning.weights import Weights, weights_of

DRAFT_TOKENS = 4  # verified in one step: the last accepted, and three drafts
EXCHANGED_TOKENS = 512  # the most tokens whose queries cache shards exchange at once
SCORED_TOKENS = 256  # prompt tokens whose logits are held at once
# For the CUDA context, NCCL, cuBLAS and CUDA graphs; on a CPU, for a rank's process.
GPU_RESERVE, CPU_RESERVE = 3 * GIB, GIB


@dataclass(frozen=True)
class Workload:
    """Every choice that costs memory. What is None is left to the plan."""

    tp: int | None = None
    pp: int | None = None
    hosts: int = 1
    context: int | None = None
    fp8_cache: bool = False
    float32: bool = False
    on_cpu: bool = False
    repacked: bool = True
    mtp: bool = False
    prefill_chunk: int = 8192
    requests: int = 128
    shards: int | None = None
    conversations: int = 1
    may_use_fp8: bool = False  # the plan may choose fp8 if no bf16 cache is large enough
    expert_ram: int = 0
    expert_slots: int | None = None

    @property
    def item_bytes(self) -> int:
        return 4 if self.float32 else 2

    @property
    def device(self) -> str:
        return "cpu" if self.on_cpu else "cuda"

    @property
    def dtype(self) -> str:
        return "float32" if self.float32 else "bfloat16"

    @property
    def kv_cache_dtype(self) -> str:
        return "fp8_e4m3" if self.fp8_cache else "auto"

    @property
    def decode_tokens(self) -> int:
        """The most tokens in one decode step."""
        return self.requests * (DRAFT_TOKENS if self.mtp else 1)


@dataclass(frozen=True)
class Budget:
    layers: range
    memory: int
    weights: Weights
    latent_bytes_per_token: int
    index_bytes_per_token: int
    workspace: int
    reserve: int
    offload: Offload

    @property
    def resident_bytes(self) -> int:
        return self.weights.bytes - self.offload.ram_bytes

    @property
    def cache_bytes_per_token(self) -> int:
        return self.latent_bytes_per_token + self.index_bytes_per_token

    def needed(self, tokens: int) -> int:
        # The pool has one page more than it hands out.
        cache = (tokens + PAGE) * self.cache_bytes_per_token
        return self.resident_bytes + self.offload.card_bytes + self.workspace + self.reserve + cache

    @property
    def tokens(self) -> int:
        """The whole pages that fit, as tokens. Negative when the weights do not."""
        fitting = (self.memory - self.needed(0)) // self.cache_bytes_per_token
        return fitting // PAGE * PAGE


def budget_of(model: Checkpoint, workload: Workload, tp: int, layers: range, memory: int) -> Budget:
    row = latent_bytes(workload.item_bytes, fp8=workload.fp8_cache)
    key = index_key_bytes(exact=workload.float32 and not workload.fp8_cache)
    return Budget(
        layers=layers,
        memory=memory,
        weights=weights_of(model, tp, layers, workload.item_bytes, workload.repacked),
        latent_bytes_per_token=-(-row * len(layers) * shard_page(workload.shards or 1) // PAGE),
        index_bytes_per_token=key * sum(map(model.config.runs_indexer, layers)),
        workspace=_workspace(model.config, workload, tp) + _exchanges(model.config, workload, row),
        reserve=CPU_RESERVE if workload.on_cpu else GPU_RESERVE,
        offload=_offload(model, workload, tp),
    )


def _offload(model: Checkpoint, workload: Workload, tp: int) -> Offload:
    """Without --expert-slots, it starts from enough slots for one token's experts."""
    config, sizes = (
        model.config,
        offloaded_layers(model, tp, workload.repacked, workload.expert_ram),
    )
    return Offload(
        sizes, config.n_routed_experts, workload.expert_slots or config.num_experts_per_tok
    )


def _workspace(config: ModelConfig, workload: Workload, tp: int) -> int:
    """The bytes of the slot and rope tables, and an allowance for one step's temporaries."""
    head_values = 2 * (LATENT + config.qk_nope_head_dim + config.v_head_dim)
    values_per_token = (
        8 * config.hidden_size
        + (config.num_attention_heads * head_values + 3 * config.intermediate_size) // tp
        + 2 * config.index_n_heads * config.index_head_dim
    )
    selections = 3 * 4 * config.index_topk
    activations = workload.prefill_chunk * (values_per_token * workload.item_bytes + selections)
    logits = 4 * 4 * config.vocab_size * max(workload.decode_tokens, SCORED_TOKENS)
    slot_table = 4 * (workload.requests + 1) * (workload.context or config.max_position_embeddings)
    rope_table = 4 * ROPE * config.max_position_embeddings
    scratch = INDEXER_SCRATCH_BYTES + (0 if workload.on_cpu else MATMUL_SCRATCH_BYTES)
    return activations + logits + slot_table + rope_table + scratch


def _exchanges(config: ModelConfig, workload: Workload, row: int) -> int:
    """The bytes that shards exchange: queries and results, or one layer of a prompt's cache."""
    if (shards := workload.shards or 1) == 1:
        return 0
    tokens = max(EXCHANGED_TOKENS, workload.decode_tokens)
    queries = 8 * tokens * config.num_attention_heads * (LATENT + ROPE) * workload.item_bytes
    pages = -(-(workload.context or config.max_position_embeddings) // PAGE)
    return max(queries, pages * (shard_page(shards) * (shards + 1) * row + 32 * PAGE))
