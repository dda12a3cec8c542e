"""Every function of sglang's that we wrap or replace by name. If one is gone, the start fails.

To add a hook:

1. Prefer a registry of sglang's (`registries.py`): each hook makes an upgrade of sglang dearer.
2. Write the function in the module for its concern, with a docstring that says what sglang does
   without it. `kinds.py` says how it is called.
3. Add a row to `HOOKS`, under the processes that need it. A target can have only one `Around`.
   The hooks for a CPU are installed first, so the others wrap those replacements.

These change sglang too, and are not in the table:

- `registries.py`: the attention backend, the defaults and refusals for arguments
  (`arguments.py`), the reply parsers (`http/parsers.py`), and torch's rendezvous (`rendezvous.py`).
- `notices.py`: a handler and two filters on sglang's loggers.
- `cpu/platform.py`: the platform, and with it the cache pool, on a machine with no GPU.
- `http/setup.py` and `http/health.py`: the app's middleware, the tokenizer manager's context
  length, and the timestamp that /health reads.
- Hooks that set attributes on sglang's objects, such as a request's grammar (`thinking_budget.py`)
  or a batch's sampling info (`sampling/steps.py`). No check notices if sglang renames one.
- `serving/launch.py`: sglang's flags and environment variables.
- `patches/`, at the repository's root: edits to the installed source, where no hook can reach.

`bench serve` also adjusts sglang's benchmark client, in `bench/serve/sglang_client.py`.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto

from glm_server.engine.cpu import pool as cpu_pool
from glm_server.engine.cpu import speculation as cpu_speculation
from glm_server.engine.cpu import transfers, workers
from glm_server.engine.hooks import (
    disabled_kernels,
    loader,
    memory,
    model_files,
    progress,
    prompt_logprobs,
    queue_limit,
    sharded_pool,
    shared_memory,
    speculation,
    stop_strings,
    thinking_budget,
)
from glm_server.engine.hooks.kinds import Around, Instead
from glm_server.engine.hooks.sampling import seeded_prefill, steps
from glm_server.engine.http import (
    call_or_answer,
    chat,
    checks,
    health,
    parsers,
    request_ids,
    setup,
    tokenizing,
)


class Where(Enum):
    EVERY_PROCESS = auto()
    CPU = auto()  # every process, on a machine with no GPU
    HTTP_SERVER = auto()  # the engine's main process, under `glm-server serve`


_HF = "sglang.srt.utils.hf_transformers"
_MANAGERS = "sglang.srt.managers"
_PARTS = f"{_MANAGERS}.scheduler_components"
_REPORTER = f"{_PARTS}.metrics_reporter.SchedulerMetricsReporter"
_MANAGER = f"{_MANAGERS}.tokenizer_manager.TokenizerManager"
_DETOKENIZER = f"{_MANAGERS}.detokenizer_manager.DetokenizerManager"
_LOGPROBS = f"{_PARTS}.logprob_result_processor.SchedulerLogprobResultProcessor"
_SENDER = f"{_PARTS}.output_sender.SenderWrapper"
_REQUEST = f"{_MANAGERS}.schedule_batch.Req"
_ADDER = f"{_MANAGERS}.schedule_policy.PrefillAdder"
_PENALIZERS = "sglang.srt.sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator"
_GRAMMARS = "sglang.srt.constrained.grammar_manager.GrammarManager"
_DRAFTING = "sglang.srt.speculative"
_EAGLE = f"{_DRAFTING}.eagle_utils"
_RAM_CACHE = "sglang.srt.mem_cache.pool_host"
_HOST_POOL = f"{_RAM_CACHE}.mla.MLATokenToKVPoolHost"
_POOL = "sglang.srt.mem_cache.memory_pool.MLATokenToKVPool"
_SIZER = "sglang.srt.model_executor.pool_configurator.DefaultPoolConfigurator"
_GATHERER = "sglang.srt.distributed.device_communicators.triton_symm_mem_ag.MultimemAllGatherer"
_ENTRY = "sglang.srt.entrypoints"
_CHAT = f"{_ENTRY}.openai.serving_chat.OpenAIServingChat"
_RESPONSES = f"{_ENTRY}.openai.serving_responses.OpenAIServingResponses"
_MESSAGES = f"{_ENTRY}.anthropic.serving.AnthropicServing"
_TOKENIZE = f"{_ENTRY}.openai.serving_tokenize.OpenAIServingTokenize"
_DETOKENIZE = f"{_ENTRY}.openai.serving_tokenize.OpenAIServingDetokenize"

HOOKS: dict[Where, Iterable[Around | Instead]] = {
    Where.EVERY_PROCESS: (
        # Loading a model
        Around(f"{_HF}.config.get_config", model_files.get_config),
        Around(f"{_HF}.tokenizer.get_tokenizer", model_files.get_tokenizer),
        Around(f"{_HF}.common.get_generation_config", model_files.get_generation_config),
        Around("sglang.srt.model_loader.loader.GGUFModelLoader.load_model", loader.load_model),
        # Progress, stop strings and the thinking budget
        Around(f"{_REPORTER}.report_prefill_stats", progress.report_prefill),
        Around(f"{_SENDER}.send_output", progress.note_output),
        Around(
            f"{_MANAGERS}.scheduler.Scheduler._abort_on_queued_limit", queue_limit.count_free_places
        ),
        Around(f"{_LOGPROBS}._process_input_token_logprobs", prompt_logprobs.keep_the_last_id),
        Around(f"{_REQUEST}._check_str_based_finish", stop_strings.stop_only_in_answer),
        Around(f"{_REQUEST}.check_match_stop_str_prefix", stop_strings.stop_only_in_answer),
        Around(f"{_REQUEST}._stop_match_tail_len", stop_strings.tail_of_answer),
        Around(f"{_DETOKENIZER}.trim_matched_stop", stop_strings.trim_only_answer),
        Around(f"{_GRAMMARS}.process_req_with_grammar", thinking_budget.add_grammar),
        Around(f"{_GRAMMARS}._apply_request_reasoning_config", thinking_budget.restrain_reasoning),
        # Speculative decoding
        Around(
            f"{_DRAFTING}.draft_utils.DraftBackendFactory._create_backend",
            speculation.create_backend,
        ),
        Around(
            f"{_DRAFTING}.eagle_worker_v2.EagleDraftWorker.init_lm_head",
            speculation.share_embedding_and_head,
        ),
        # Sampling
        Around(f"{_PENALIZERS}.__init__", steps.disable_penalizers),
        Around(f"{_MANAGERS}.tp_worker.TpModelWorker.forward_batch_generation", steps.prepare_step),
        Around("sglang.srt.model_executor.model_runner.ModelRunner.sample", steps.sample),
        Around("sglang.srt.layers.sampler.Sampler._sample_from_probs", steps.draw),
        Around(f"{_EAGLE}.eagle_sample", steps.verify),
        Instead(f"{_EAGLE}.sampling_softmax", steps.verifying_softmax, is_given_original=True),
        Around("sglang.srt.layers.logprob_processor.compute_spec_logprobs", steps.score_drafts),
        Around(f"{_REQUEST}._check_vocab_boundary_finish", steps.fail_on_nan),
        Around(f"{_ADDER}.add_one_req", seeded_prefill.add_prompt),
        Around(f"{_ADDER}.add_chunked_req", seeded_prefill.continue_prompt),
        # Memory and kernels
        Around(f"{_MANAGERS}.load_snapshot.shm_path_for", shared_memory.file_path),
        Around("sglang.srt.utils.stale_shm_cleanup.make_shm_name", shared_memory.segment_name),
        Around("sglang.srt.utils.common.get_nvgpu_memory_capacity", memory.gpu_memory_mib),
        Around(f"{_RAM_CACHE}.base.host_memory_budget_bytes", memory.ram_cache_budget),
        Around(f"{_RAM_CACHE}.common._cuda_host_register", memory.pin_ram_cache),
        Around(f"{_GATHERER}._build", disabled_kernels.gather_with_nccl),
        Around(
            "sglang.kernels.ops.memory.small_copy.try_small_copy", disabled_kernels.copy_with_torch
        ),
        # Cache shards
        Around(f"{_SIZER}._compute_cell_size", sharded_pool.bytes_per_token),
        Around(f"{_POOL}._create_buffers", sharded_pool.create_buffers),
        Around(f"{_HOST_POOL}.get_size_per_token", sharded_pool.host_bytes_per_token),
        Around(f"{_HOST_POOL}.init_kv_buffer", sharded_pool.create_host_buffer),
        Instead(
            f"{_RAM_CACHE}.mla.transfer_kv_direct", sharded_pool.copy_pages, is_given_original=True
        ),
    ),
    Where.CPU: (
        # Speculative decoding
        Instead(f"{_EAGLE}.build_tree_kernel_efficient_func", cpu_speculation.build_chain),
        Instead(f"{_EAGLE}.verify_tree_greedy_func", cpu_speculation.verify_chain),
        Instead(f"{_EAGLE}.tree_speculative_sampling_target_only", cpu_speculation.sample_chain),
        Instead(f"{_EAGLE}.sampling_softmax", cpu_speculation.softmax),
        Instead(f"{_EAGLE}.top_k_renorm_prob", cpu_speculation.top_k),
        Instead(f"{_EAGLE}.top_p_renorm_prob", cpu_speculation.top_p),
        # The RAM cache
        Around(f"{_RAM_CACHE}.dsa.make_dsa_indexer_pool_decl", cpu_pool.index_keys_in_ram),
        Instead(f"{_RAM_CACHE}.common._cuda_host_register", lambda *_: None),
        Instead(f"{_RAM_CACHE}.mla.transfer_kv_direct", transfers.copy_rows),
        Instead(f"{_RAM_CACHE}.dsa.transfer_kv_direct", transfers.copy_rows),
    ),
    Where.HTTP_SERVER: (
        # Start, stop, health and connections
        Around(f"{_ENTRY}.engine._set_envs_and_config", workers.fork_on_cpu),
        Around(f"{_ENTRY}.http_server._freeze_gc_after_server_warmup", setup.once_serving),
        Around(f"{_ENTRY}.http_server.set_global_state", setup.adopt_engine),
        Instead(
            f"{_MANAGERS}.tokenizer_manager.collect_scheduler_processes",
            setup.schedulers_to_wait_for,
            is_given_original=True,
        ),
        Around(f"{_MANAGER}._handle_batch_output", health.note_output),
        Around(f"{_MANAGER}._send_one_request", checks.send),
        Around(f"{_MANAGER}.abort_request", request_ids.abort),
        Around("uvicorn.config.Config.load", setup.use_our_connections),
        Around(
            f"{_MANAGERS}.tokenizer_manager.SignalHandler.running_phase_sigquit_handler",
            setup.cut_replies_first,
        ),
        # Requests and replies
        Around("fastapi.dependencies.utils.request_body_to_args", checks.parse_body),
        Around(
            f"{_MANAGERS}.io_struct.GenerateReqInput.normalize_batch_and_arguments", checks.expand
        ),
        Around(f"{_MANAGER}._validate_one_request", checks.validate),
        Around(f"{_DETOKENIZE}._convert_to_internal_request", checks.detokenize),
        Around(f"{_CHAT}._process_messages", chat.prepare),
        Around(f"{_CHAT}.apply_reasoning_enabled", chat.switch_thinking),
        Around(f"{_CHAT}.supports_native_reasoning_history", chat.reads_reasoning),
        Instead(f"{_ENTRY}.openai.serving_chat.Draft202012Validator", chat.AnySchema),
        Around(f"{_RESPONSES}.create_responses", chat.create_response),
        Around(
            f"{_ENTRY}.openai.protocol.ResponsesRequest.to_sampling_params", chat.whole_output_limit
        ),
        Around(
            f"{_ENTRY}.openai.protocol.ChatCompletionRequest.to_sampling_params",
            call_or_answer.sampling_params,
        ),
        Around(f"{_CHAT}._process_tool_calls", parsers.whole_calls),
        Around(f"{_CHAT}._process_tool_call_stream", parsers.stream_in_order),
        Around(f"{_MANAGER}._init_req_state", checks.start_request),
        Around(f"{_MANAGER}.generate_request", checks.generate),
        # Tokenizing
        Around(f"{_CHAT}._render_and_encode_chat_template", tokenizing.render),
        Around(f"{_CHAT}._append_assistant_prefix_to_prompt_ids", tokenizing.append_prefix),
        Around(f"{_MANAGER}._tokenize_texts", tokenizing.raw_prompt),
        Around(f"{_TOKENIZE}._handle_non_streaming_request", tokenizing.tokenize_route),
        Around(f"{_RESPONSES}._make_request", tokenizing.off_the_loop),
        Around(f"{_MESSAGES}.handle_count_tokens", tokenizing.off_the_loop),
        Around(f"{_MESSAGES}._handle_streaming", tokenizing.prepare_ahead),
        Around(f"{_MESSAGES}._handle_non_streaming", tokenizing.prepare_ahead),
    ),
}


def install(where: Where) -> None:
    for hook in HOOKS[where]:
        hook.install()
