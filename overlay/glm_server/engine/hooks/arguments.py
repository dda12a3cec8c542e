"""Our defaults and refusals.

They run in sglang's argument resolution, so that plain `sglang serve` gets them too.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.model_executor.cuda_graph_config import Backend

from glm_server.base.errors import Refusal, exit_on_refusal, refuse_if_any
from glm_server.checkpoint.safetensors.config import MODEL_TYPE
from glm_server.checkpoint.safetensors.folder import CONFIG, local_folder
from glm_server.engine.hooks.model_files import glm_model, with_overrides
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
_MODEL_PATHS = "model_path", "tokenizer_path", "speculative_draft_model_path"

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
_DECODER_NEEDS = {
    "load_format": "gguf",
    "quantization": "gguf",
    "ep_size": 1,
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
    # Our kernels multiply every format, and our fp8 cache has scales of its own.
    "fp4_gemm_runner_backend": "auto",
    "fp8_gemm_runner_backend": "auto",
    "modelopt_quant": None,
    "quantization_param_path": None,
    "model_impl": "auto",
}
# A storage backend would save one rank's rows as if they were the whole cache.
_SHARDS_NEED = {"hicache_storage_backend": None}


@exit_on_refusal()
def choose_defaults(server_args: Any, original: Resolver) -> None:
    args = resolving_view(server_args)
    if args.device is None and not torch.cuda.is_available():
        declare_resolution(server_args, "glm_server", device="cpu")
    original(server_args)
    on_cpu, backend = args.device == "cpu", args.attention_backend
    # sglang's own class serves a folder, unless our backend is named. It cannot run on a CPU.
    if (backend == ATTENTION_BACKEND or (backend is None and on_cpu)) and _is_glm_folder(
        args.model_path
    ):
        paths = [it for it in _MODEL_PATHS if getattr(args, it) == args.model_path]
        declare_resolution(
            server_args, "glm_server", **dict.fromkeys(paths, str(Path(args.model_path, CONFIG)))
        )
    if glm_model(args.model_path) is None:
        if backend == ATTENTION_BACKEND:
            cause = f"{ATTENTION_BACKEND} serves only GLM-5, from a local file or folder"
            raise Refusal(args.model_path, cause, "use `glm-server serve`, or another backend")
        return
    require_patches()
    if backend not in (None, ATTENTION_BACKEND):
        raise _other_backend(backend)
    # Under these names sglang leaves quantization to the loader, whatever the files' format. It
    # detects even a GGUF too late: on SM100 it has by then chosen a MoE runner.
    declare_resolution(
        server_args,
        "glm_server",
        quantization=args.quantization or "gguf",
        load_format="gguf" if args.load_format == "auto" else args.load_format,
    )
    declare_resolution(
        server_args,
        "glm_server",
        attention_backend=ATTENTION_BACKEND,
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
        "is part of sglang's own model class, whose indexer fuses wk and weights_proj into one "
        "bf16 weight. That rounding changes which keys are chosen"
    )
    remedy = "to rule out our kernels, use --kernels torch, or `sglang serve` on safetensors"
    return Refusal(subject, cause, remedy)


def _is_glm_folder(path: str) -> bool:
    if not Path(path, CONFIG).is_file():
        return False
    return local_folder(Path(path)).json(CONFIG).get("model_type") == MODEL_TYPE


@exit_on_refusal()
def refuse_unsupported(server_args: Any, original: Resolver) -> None:
    original(server_args)
    args = resolving_view(server_args)
    reasons: dict[str, Refusal] = {}
    if checkpoint := glm_model(args.model_path):
        check_split(checkpoint, args.tp_size)
        with_overrides(checkpoint.config, model_config_of(server_args).model_override_args)
        if args.speculative_algorithm:
            check_drafting(checkpoint, args.tp_size, args.pp_size)
        reasons |= {r.subject: r for r in _unmet(args, _DECODER_NEEDS, "glm-server's decoder")}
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


def _gpu_reasons(model_config: Any) -> Iterator[Refusal]:
    if model_config.dtype == torch.float32:
        yield Refusal("--dtype float32", "is for exact comparison on a CPU", "use bfloat16")
    major, minor = torch.cuda.get_device_capability()
    if (major, minor) < OLDEST_CAPABILITY:
        cause = f"SM{major}{minor} has no bf16 tensor cores"
        yield Refusal("this GPU", cause, "use a card of SM80 (Ampere) or newer")
