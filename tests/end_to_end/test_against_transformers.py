"""The real server, against transformers on the same weights."""

import sys
from pathlib import Path

import pytest
import torch

from glm_server.checkpoint.quant_types import GGUF_TYPES
from synthetic.tiny import VOCABULARY, mixed_model, prompt
from synthetic.tokenizer import build_tokenizer
from tests.support.agreement import (
    assert_holds_what_was_planned,
    decode_errors,
    is_exact,
    plain_errors,
    prefill_errors,
)
from tests.support.bf16 import AFTER_A_FLIP, SAME_CHOICES_FP8_CACHE, Bounds, same_choices
from tests.support.servers import serving
from tests.support.streams import assert_streams_during_a_prefill

EXACTLY = ("--dtype", "float32")
TWO_SHARDS = ("--tp", 2, "--cache-shards", 2)
SMALL_CHUNKS = ("--chunked-prefill-size", 128, "--max-running-requests", 8)


@pytest.fixture(scope="module")
def two_ranks(tiny_file, tmp_path_factory):
    flags = (*EXACTLY, *TWO_SHARDS, *SMALL_CHUNKS)
    folder = tmp_path_factory.mktemp("server")
    # Prefetching does nothing on a CPU, but the layers that are built for it must be right too.
    with serving(folder, tiny_file.parent, *flags, GLM_SERVER_PREFETCH="1") as server:
        yield server


def test_the_model_holds_every_type(tiny):
    assert {quant.name for _, quant in tiny.tensors.values()} == set(GGUF_TYPES)


def test_chunked_prefill_on_two_ranks(two_ranks, tiny):
    within, beyond = prefill_errors(two_ranks, tiny)
    assert is_exact(within)
    assert is_exact(beyond)


def test_a_batch_decodes_across_page_and_top_k_boundaries(two_ranks, tiny):
    prompts = [prompt(length, seed=1) for length in (1, 12, 60, 125)]
    for ids, reply in zip(prompts, two_ranks.generate(prompts, 8), strict=True):
        assert is_exact(decode_errors(tiny, ids, reply))


def test_the_vocabularys_last_token_keeps_its_id(two_ranks):
    ids = [3, VOCABULARY - 1, 4]
    listed = two_ranks.generate(ids, 1, score_from=0)["meta_info"]["input_token_logprobs"]
    assert [token for _, token, _ in listed] == ids


def test_a_cached_prefix_keeps_its_index_keys(two_ranks, tiny):
    shared = prompt(130, seed=2)
    two_ranks.generate(shared, 1)
    ids = shared + prompt(9)
    reply = two_ranks.generate(ids, 8)
    assert reply["meta_info"]["cached_tokens"] == 128
    assert is_exact(decode_errors(tiny, ids, reply))


def test_a_stream_keeps_moving_during_a_prefill(two_ranks):
    assert_streams_during_a_prefill(two_ranks, 128)


def test_the_log_tells_of_progress_and_index_sharing(two_ranks):
    assert "Loading weights: 100%" in two_ranks.log
    assert "2 of 4 layers run an indexer" in two_ranks.log


def test_two_ranks_hold_what_was_planned(two_ranks, tiny_file):
    assert_holds_what_was_planned(two_ranks, tiny_file, *EXACTLY, *TWO_SHARDS)


def test_every_port_is_on_loopback(two_ranks):
    sockets = [c for process in two_ranks.processes() for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize(("tp", "shards"), [(3, 1), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_eight_heads_on_more_ranks(tmp_path, tp, shards):
    types = "NVFP4", "Q4_K", "Q8_0", "IQ2_XXS", "F16"
    tiny = mixed_model(types, num_attention_heads=8, num_key_value_heads=8)
    arguments = tiny.write(tmp_path / "m.gguf"), *EXACTLY, "--tp", tp, "--cache-shards", shards
    with serving(tmp_path, *arguments) as server:
        assert all(map(is_exact, prefill_errors(server, tiny)))
        assert is_exact(decode_errors(tiny, prompt(60), server.generate(prompt(60), 8)))
        assert_holds_what_was_planned(server, *arguments)


@pytest.mark.parametrize(
    "split",
    [
        ("--mtp", "--trust-remote-code", "--attention-backend=sm120_sparse_mla"),
        pytest.param(
            ("--tp=3", "--cache-shards=3", "--expert-ram=1GiB", "--expert-slots=2"),
            marks=pytest.mark.slow,
        ),
        pytest.param(("--pp=2", "--ram-cache=1GiB"), marks=pytest.mark.slow),
    ],
    ids=["drafting", "uneven", "pipeline"],
)
def test_every_format_of_safetensors(quantized, quantized_folder, tmp_path, split):
    with serving(tmp_path, quantized_folder, *EXACTLY, *split) as server:
        assert all(map(is_exact, prefill_errors(server, quantized)))
        assert is_exact(decode_errors(quantized, prompt(60), server.generate(prompt(60), 8)))
        chat = {"messages": [{"role": "user", "content": "Hello!"}]}
        expected = build_tokenizer().apply_chat_template(
            chat["messages"], add_generation_prompt=True
        )
        assert server.request("/v1/tokenize", chat)["tokens"] == expected["input_ids"]
        if "--tp=3" in split:
            assert_holds_what_was_planned(server, quantized_folder, *EXACTLY, *split)


def test_bf16_with_an_fp8_cache(tiny, tiny_file, tmp_path):
    arguments = (tiny_file, "--kv-cache-dtype", "fp8")
    with serving(tmp_path, *arguments, probes=["drawn_choices"]) as server:
        with same_choices(server, tiny):
            ids = prompt(60)
            errors = prefill_errors(server, tiny, seed=1, measure=plain_errors)
            errors += (decode_errors(tiny, ids, server.generate(ids, 8), plain_errors),)
        within, beyond = prefill_errors(server, tiny, measure=plain_errors)
        assert_holds_what_was_planned(server, *arguments)
    SAME_CHOICES_FP8_CACHE.check(torch.cat(errors))
    # With its own choices, some of which rounding flips.
    Bounds(AFTER_A_FLIP, median=0.08).check(within)
    Bounds(AFTER_A_FLIP, median=0.3).check(beyond)


@pytest.mark.slow
def test_plain_sglang_serves_tied_embeddings_from_any_shard(tmp_path):
    tied = mixed_model(tie_word_embeddings=True)
    tied.write(tmp_path / "tied.gguf", tensors_per_shard=50)
    with serving(
        tmp_path,
        *("--model-path", max(tmp_path.glob("*.gguf")), "--max-total-tokens", 4096, *EXACTLY),
        "--disable-radix-cache",
        program=(Path(sys.executable).with_name("sglang"), "serve"),
        ready="ready to roll",
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{tmp_path}/rendezvous",
    ) as server:
        assert all(map(is_exact, prefill_errors(server, tied)))
        ids, sampling = prompt(5), {"temperature": 0, "max_new_tokens": 1}
        embedded = tied.oracle.model.embed_tokens.weight[ids].tolist()
        reply = server.request("/generate", {"input_embeds": embedded, "sampling_params": sampling})
        assert reply["output_ids"] == server.generate(ids, 1)["output_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "tp", "spares_short_prompts"),
    [
        ("dense_attention", 1, True),
        ("half_split_indexer_rope", 1, True),
        ("same_slice_on_every_rank", 2, False),
    ],
)
def test_the_comparison_notices(fault, tp, spares_short_prompts, tiny, tiny_file, tmp_path):
    with serving(tmp_path, tiny_file, *EXACTLY, "--tp", tp, probes=[fault]) as server:
        within, beyond = prefill_errors(server, tiny)
    assert is_exact(within) == spares_short_prompts
    assert beyond.median() > 0.02


@pytest.mark.slow
def test_a_pipeline_hands_a_selection_to_the_next_stage(tiny, tiny_file, tmp_path):
    # A stage for each layer, so both layers that share a selection get it from another process.
    with serving(tmp_path, tiny_file, *EXACTLY, "--pp", 4, *SMALL_CHUNKS) as server:
        assert_streams_during_a_prefill(server, 128, stages=4)
        assert all(map(is_exact, prefill_errors(server, tiny)))
        assert is_exact(decode_errors(tiny, prompt(60), server.generate(prompt(60), 8)))
