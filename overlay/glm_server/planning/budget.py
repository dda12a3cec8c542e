"""What one GPU of a pipeline stage spends its memory on."""

from __future__ import annotations

from dataclasses import dataclass

from glm_server.checkpoint.config import ModelConfig
from glm_server.checkpoint.dimensions import LATENT, ROPE
from glm_server.checkpoint.local import Model
from glm_server.planning.geometry import PAGE, index_key_bytes, latent_bytes, shard_page
from glm_server.planning.kernel_memory import INDEXER_SCRATCH_BYTES, MATMUL_SCRATCH_BYTES
from glm_server.planning.offload import Offload, offloaded_layers
from glm_server.planning.sizes import GIB
from glm_server.planning.weights import Weights, weights_of

DRAFT_TOKENS = 4  # verified in one step: the last accepted, and three drafts
EXCHANGED_TOKENS = 512  # whose queries the shards of a cache send each other at once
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
    may_use_fp8: bool = False  # if nothing else holds the conversations
    expert_ram: int = 0
    expert_slots: int | None = None

    @property
    def item_bytes(self) -> int:
        return 4 if self.float32 else 2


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
        spare = (self.memory - self.needed(0)) // self.cache_bytes_per_token
        return spare // PAGE * PAGE


def budget_of(model: Model, load: Workload, tp: int, layers: range, memory: int) -> Budget:
    row = latent_bytes(load.item_bytes, fp8=load.fp8_cache)
    key = index_key_bytes(exact=load.float32 and not load.fp8_cache)
    return Budget(
        layers=layers,
        memory=memory,
        weights=weights_of(model, tp, layers, load.item_bytes, load.repacked),
        latent_bytes_per_token=-(-row * len(layers) * shard_page(load.shards or 1) // PAGE),
        index_bytes_per_token=key * sum(map(model.config.runs_indexer, layers)),
        workspace=_workspace(model.config, load, tp) + _exchanges(model.config, load, row),
        reserve=CPU_RESERVE if load.on_cpu else GPU_RESERVE,
        offload=_offload(model, load, tp),
    )


def _offload(model: Model, load: Workload, tp: int) -> Offload:
    """With the fewest slots that are worth having, unless a number was given."""
    config, sizes = model.config, offloaded_layers(model, tp, load.repacked, load.expert_ram)
    return Offload(sizes, config.n_routed_experts, load.expert_slots or config.num_experts_per_tok)


def _workspace(config: ModelConfig, load: Workload, tp: int) -> int:
    """Tables, and an allowance for what one step allocates and frees."""
    head_values = 2 * (LATENT + config.qk_nope_head_dim + config.v_head_dim)
    values_per_token = (
        8 * config.hidden_size
        + (config.num_attention_heads * head_values + 3 * config.intermediate_size) // tp
        + 2 * config.index_n_heads * config.index_head_dim
    )
    selections = 3 * 4 * config.index_topk
    activations = load.prefill_chunk * (values_per_token * load.item_bytes + selections)
    decoded = load.requests * (DRAFT_TOKENS if load.mtp else 1)
    logits = 4 * 4 * config.vocab_size * max(decoded, SCORED_TOKENS)
    slot_table = 4 * (load.requests + 1) * (load.context or config.max_position_embeddings)
    rope_table = 4 * ROPE * config.max_position_embeddings
    scratch = INDEXER_SCRATCH_BYTES + (0 if load.on_cpu else MATMUL_SCRATCH_BYTES)
    return activations + logits + slot_table + rope_table + scratch


def _exchanges(config: ModelConfig, load: Workload, row: int) -> int:
    """What shards send each other: queries and results, or one layer of a prompt's whole cache."""
    if (shards := load.shards or 1) == 1:
        return 0
    tokens = max(EXCHANGED_TOKENS, load.requests * (DRAFT_TOKENS if load.mtp else 1))
    queries = 8 * tokens * config.num_attention_heads * (LATENT + ROPE) * load.item_bytes
    pages = -(-(load.context or config.max_position_embeddings) // PAGE)
    return max(queries, pages * (shard_page(shards) * (shards + 1) * row + 32 * PAGE))
