"""Our defaults and refusals.

They run in sglang's argument resolution, so that plain `sglang serve` gets them too.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.configs.model_config import is_glm_moe_dsa
from sglang.srt.model_executor.cuda_graph_config import Backend

from glm_server.base.errors import Refusal, exit_on_refusal, refuse_if_any
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, MAX_INDEX_TOPK
from glm_server.engine.hooks.gguf_files import glm_model, with_overrides
from glm_server.engine.hooks.sharded_pool import shard_count
from glm_server.engine.model.attention import ATTENTION_BACKEND
from glm_server.engine.model.device_ops import kernels_kind
from glm_server.machine.gpus import OLDEST_CAPABILITY
from glm_server.patching.apply import require_patches
from glm_server.planning.geometry import PAGE
from glm_server.planning.splits import check_drafting, check_split
from glm_server.serving.launch import cpu_environment
from glm_server.serving.settings import triton_needs_a_gpu

Resolver = Callable[[Any], None]

# Each table maps a field of sglang's arguments to the only value that works.
_BACKEND_NEEDS = {
    "tokenizer_worker_num": 1,  # extra tokenizer workers load no plugins
    "page_size": PAGE,
    "prefill_attention_backend": None,
    "decode_attention_backend": None,
    "dsa_prefill_backend": None,
    "dsa_decode_backend": None,
    "dcp_size": 1,
    "attn_cp_size": 1,
    "attn_dp_size": 1,
    "enable_prefill_cp": False,
    "enable_hisparse": False,
    "enable_two_batch_overlap": False,
    "enable_torch_compile": False,
    "enable_unified_memory": False,
    "disaggregation_mode": "null",
    "speculative_token_map": None,
    "speculative_use_rejection_sampling": False,
}
_GGUF_NEEDS = {
    "tokenizer_worker_num": 1,
    "load_format": "gguf",
    "quantization": "gguf",
    "ep_size": 1,
    "attn_dp_size": 1,
    "moe_dense_tp_size": None,
    "moe_a2a_backend": "none",
    "moe_runner_backend": "auto",
    "cpu_offload_gb": 0,
    "enable_eplb": False,
    "enable_lora": None,
    "lora_paths": None,
    # These reach into the modules of sglang's own model class.
    "offload_group_size": -1,
    "debug_tensor_dump_output_folder": None,
    "forward_hooks": None,
    "enable_return_routed_experts": False,
    "enable_return_indexer_topk": False,
    "expert_distribution_recorder_mode": None,
}
# A storage backend would save one rank's rows as if they were the whole cache.
_SHARDS_NEED = {"hicache_storage_backend": None}


@exit_on_refusal()
def choose_defaults(server_args: Any, original: Resolver) -> None:
    args = resolving_view(server_args)
    if args.device is None and not torch.cuda.is_available():
        declare_resolution(server_args, "glm_server", device="cpu")
    original(server_args)
    is_gguf = glm_model(args.model_path) is not None
    on_cpu = args.device == "cpu"
    backend = args.attention_backend
    # No backend of sglang's runs sparse attention on a CPU.
    if backend is None and (is_gguf or (on_cpu and _is_glm(server_args))):
        backend = ATTENTION_BACKEND
    if is_gguf or backend == ATTENTION_BACKEND:
        require_patches()
    if is_gguf and args.quantization is None:
        # sglang detects a GGUF too late: on SM100 it has by then chosen the MoE runner for
        # unquantized weights.
        declare_resolution(server_args, "glm_server", quantization="gguf")
    if is_gguf and backend != ATTENTION_BACKEND:
        raise _other_backend(backend)
    if backend != ATTENTION_BACKEND:
        return
    declare_resolution(
        server_args,
        "glm_server",
        attention_backend=backend,
        # On by default for SM90 and SM100, and never tried with these layers.
        enforce_disable_flashinfer_allreduce_fusion=True,
        disable_prefill_cuda_graph=True,
        # The torch reference reads values back to the host, which a graph cannot do.
        disable_decode_cuda_graph=args.disable_decode_cuda_graph
        or on_cpu
        or kernels_kind() == "torch",
    )
    if on_cpu or shard_count() > 1:
        # sglang's other ways of copying to the RAM cache have no torch implementation, and cannot
        # copy the shorter pages of a shard.
        declare_resolution(
            server_args, "glm_server", hicache_io_backend="direct", hicache_mem_layout="layer_first"
        )
    if on_cpu:
        ranks, drafts = args.tp_size * args.pp_size, args.speculative_algorithm is not None
        for name, value in cpu_environment(ranks, drafts).items():
            os.environ.setdefault(name, value)


def _other_backend(backend: str) -> Refusal:
    subject = f"--attention-backend {backend}"
    if backend not in ("dsa", "nsa"):
        return Refusal(subject, "attends densely, which is wrong for GLM-5", "leave it out")
    cause = (
        "cannot load a GGUF: its indexer fuses wk and weights_proj into one dense bf16 weight, "
        "and that rounding changes which keys are chosen"
    )
    remedy = "to rule out our kernels, use --kernels torch; dsa serves safetensors checkpoints"
    return Refusal(subject, cause, remedy)


def _is_glm(server_args: Any) -> bool:
    return bool(is_glm_moe_dsa(model_config_of(server_args).hf_config))


@exit_on_refusal()
def refuse_unsupported(server_args: Any, original: Resolver) -> None:
    original(server_args)
    args = resolving_view(server_args)
    reasons: dict[str, Refusal] = {}
    if gguf := glm_model(args.model_path):
        check_split(gguf, args.tp_size)
        with_overrides(gguf.config, model_config_of(server_args).model_override_args)
        if args.speculative_algorithm:
            check_drafting(gguf, args.tp_size, args.pp_size)
        reasons |= {r.subject: r for r in _unmet(args, _GGUF_NEEDS, "a GLM-5 GGUF")}
    if shard_count() > 1:
        reasons |= {r.subject: r for r in _unmet(args, _SHARDS_NEED, "--cache-shards")}
    if args.attention_backend == ATTENTION_BACKEND:
        reasons |= {r.subject: r for r in _backend_reasons(args, model_config_of(server_args))}
    refuse_if_any(list(reasons.values()))


def _unmet(args: Any, needs: dict[str, Any], who: str) -> Iterator[Refusal]:
    for field, needed in needs.items():
        value = getattr(args, field)
        if value != needed and (value or needed):
            flag = f"--{field.replace('_', '-')}" + ("" if value is True else f" {value}")
            yield Refusal(flag, f"does not work with {who}", "leave this option out")


def _backend_reasons(args: Any, model_config: Any) -> Iterator[Refusal]:
    yield from _unmet(args, _BACKEND_NEEDS, ATTENTION_BACKEND)
    drafting = (
        args.speculative_algorithm,
        args.speculative_eagle_topk,
        args.speculative_draft_model_path,
    )
    if args.speculative_algorithm and drafting != ("EAGLE", 1, args.model_path):
        cause = f"{ATTENTION_BACKEND} drafts one chain, with the model's own NextN block"
        yield Refusal(f"--speculative-algorithm {args.speculative_algorithm}", cause, "use --mtp")
    graphs = args.cuda_graph_config
    if graphs.prefill.backend != Backend.DISABLED:
        cause = f"{ATTENTION_BACKEND} would replay stale metadata in them"
        yield Refusal("prefill CUDA graphs", cause, "leave --cuda-graph-backend-prefill out")
    can_capture = args.device == "cuda" and kernels_kind() == "triton"
    if graphs.decode.backend not in (Backend.DISABLED, Backend.FULL if can_capture else None):
        cause = "only whole graphs of the Triton kernels on a GPU are supported"
        yield Refusal("decode CUDA graphs", cause, "leave --cuda-graph-backend-decode out")
    own_type = ("bf16", "bfloat16") if model_config.dtype == torch.bfloat16 else ()
    if args.kv_cache_dtype not in ("auto", "fp8_e4m3", *own_type):
        cause = "not a cache type that the kernels read at this --dtype"
        yield Refusal(f"--kv-cache-dtype {args.kv_cache_dtype}", cause, "use auto or fp8_e4m3")
    if model_config.dtype == torch.float16:
        yield Refusal("--dtype float16", "this model's activations overflow it", "use bfloat16")
    if args.device == "cuda":
        yield from _gpu_reasons(model_config)
    elif args.device != "cpu" or torch.cuda.is_available():
        cause = f"{ATTENTION_BACKEND} runs on NVIDIA GPUs, or on a CPU when none is visible"
        yield Refusal(f"--device {args.device}", cause, "for a CPU, set CUDA_VISIBLE_DEVICES=''")
    elif kernels_kind() == "triton":
        yield triton_needs_a_gpu()
    if not _has_glm_attention(model_config.hf_config):
        cause = f"{ATTENTION_BACKEND} is written for GLM-5's attention and indexer"
        yield Refusal(args.model_path, cause, "choose another --attention-backend")


def _gpu_reasons(model_config: Any) -> Iterator[Refusal]:
    if model_config.dtype == torch.float32:
        yield Refusal("--dtype float32", "is for exact comparison on a CPU", "use bfloat16")
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < OLDEST_CAPABILITY:
        cause = f"SM{major}{minor} has no bf16 tensor cores"
        yield Refusal("this GPU", cause, "use a card of SM80 (Ampere) or newer")


def _has_glm_attention(config: Any) -> bool:
    return bool(
        is_glm_moe_dsa(config)
        and getattr(config, "indexer_rope_interleave", False)
        and (config.index_n_heads, config.index_head_dim) == (INDEX_HEADS, INDEX_DIM)
        and config.kv_lora_rank == LATENT
        and config.index_topk <= MAX_INDEX_TOPK
    )
