"""The demo with --mtp."""

import re
from collections import Counter

import pytest
import torch

from glm_server.demo.lines import ARITHMETIC, DEMO_MODEL, GREETING, HELLO
from synthetic.tiny import Tiny
from tests.end_to_end.test_clients import (  # noqa: F401  (they run here again)
    claude,
    client,
    system,
    test_a_tool_loop_by_anthropic_with_a_changing_billing_line,
    test_a_tool_loop_by_chat_completions,
    test_a_tool_loop_by_responses,
    test_output_follows_a_json_schema,
)
from tests.end_to_end.test_requests import test_a_grammar_that_allows_nothing_or_nests_without_end  # noqa: F401
from tests.support.agreement import EXACT, assert_holds_what_was_planned, decode_errors, is_exact
from tests.support.oracle import oracle_of
from tests.support.servers import serving
from tests.support.streams import assert_streams_during_a_prefill

FLAGS = "--mtp", "--dtype=float32", "--max-running-requests=8", "--chunked-prefill-size=128"
SPREAD = "--tp=3", "--cache-shards=3", "--expert-ram=1GiB", "--expert-slots=2"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafting")
    with serving(
        folder, *FLAGS, "--random-seed", 0, key="sesame", GLM_SERVER_API_KEY="sesame"
    ) as it:
        yield it


def chat_ids(server, question):
    body = {"messages": [{"role": "user", "content": question}]}
    return server.request("/v1/tokenize", body)["tokens"]


def next_token_logprobs(server, ids, first, top):
    """From one prefill, which drafts nothing: the `top` choices after `first` tokens and on."""
    body = {"return_logprob": True, "logprob_start_len": first - 1, "top_logprobs_num": top}
    reply = server.request(
        "/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, **body}
    )
    return reply["meta_info"]["input_top_logprobs"][1:]


def test_greedy_output_is_the_models_own(demo):
    # Drafts of the dialogues are accepted, and most of the others are not.
    prompts = [chat_ids(demo, GREETING), [7] * 3, list(range(61)), list(range(300, 174, -1))]
    replies = demo.generate(prompts, 40)
    for ids, reply in zip(prompts, replies, strict=True):
        served, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        best = [top[0] for top in next_token_logprobs(demo, [*ids, *tokens], len(ids), 1)]
        assert list(tokens) == [token for _, token, _ in best]
        assert served == pytest.approx([logprob for logprob, _, _ in best], abs=EXACT)
    histograms = [reply["meta_info"]["spec_correct_drafts_histogram"] for reply in replies]
    assert {n for counts in histograms for n, count in enumerate(counts) if count} == {0, 1, 2, 3}


@pytest.mark.parametrize("question", [GREETING, ARITHMETIC])
def test_most_drafts_are_accepted(demo, question):
    body = {"input_ids": chat_ids(demo, question), "sampling_params": {"temperature": 0}}
    reply = demo.request("/generate", body)
    assert reply["meta_info"]["spec_accept_length"] > 1.5
    assert (HELLO.content in reply["text"]) == (question == GREETING)


def test_sampled_tokens_follow_the_models_distribution(demo):
    ids, draws = chat_ids(demo, GREETING), 160
    sampling = {"temperature": 8, "top_k": 3, "max_new_tokens": 2, "n": 32, "ignore_eos": True}
    body = {"input_ids": ids, "sampling_params": sampling}
    outputs = [r["output_ids"] for _ in range(draws // 32) for r in demo.request("/generate", body)]
    # The first token comes from the prefill, and the second from verifying drafts.
    first = Counter(output[0] for output in outputs).most_common(1)[0][0]
    seconds = [second for token, second in outputs if token == first]
    (top,) = next_token_logprobs(demo, [*ids, first, 0], len(ids) + 1, 3)
    chances = (torch.tensor([logprob for logprob, _, _ in top]) / 8).softmax(0).tolist()
    assert set(seconds) == {token for _, token, _ in top}
    for (_, token, _), chance in zip(top, chances, strict=True):
        deviation = (len(seconds) * chance * (1 - chance)) ** 0.5
        assert seconds.count(token) == pytest.approx(len(seconds) * chance, abs=4 * deviation)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("start", ["A", "A greeting", "A greeting,", "A greeting, so"])
def test_a_grammar_holds_past_accepted_drafts(demo, start, temperature):
    sampling = {"regex": (pattern := f"{start}[0-9]{{3}}"), "temperature": temperature}
    body = {"input_ids": chat_ids(demo, GREETING), "sampling_params": sampling}
    assert re.fullmatch(pattern, demo.request("/generate", body)["text"])


def test_a_stream_keeps_moving_during_a_prefill(demo):
    assert_streams_during_a_prefill(demo, 128)


def test_stop_strings_and_thinking_budgets_hold_past_accepted_drafts(demo):
    body = {"model": "glm-5", "messages": [{"role": "user", "content": GREETING}], "temperature": 0}
    reply = demo.request("/v1/messages", body | {"max_tokens": 200, "stop_sequences": ["demo"]})
    assert reply["stop_sequence"] == "demo"
    assert reply["content"][-1]["text"] == HELLO.content.partition("demo")[0]
    reply = demo.request(
        "/v1/chat/completions",
        body | {"max_tokens": 20, "thinking": {"type": "enabled", "budget_tokens": 3}},
    )
    assert reply["usage"]["reasoning_tokens"] <= 4


def test_three_ranks_and_shards_with_experts_in_ram(tmp_path):
    oracle, prompts = Tiny(oracle_of(DEMO_MODEL), {}, {}), [[7], list(range(300, 100, -1))]
    with serving(tmp_path, *FLAGS, *SPREAD) as server:
        prompts.append(chat_ids(server, GREETING))
        for ids, reply in zip(
            prompts * 2, server.generate(prompts, 12) + server.generate(prompts, 4), strict=True
        ):
            assert is_exact(decode_errors(oracle, ids, reply))
        assert_holds_what_was_planned(server, DEMO_MODEL, *FLAGS, *SPREAD)


def test_the_plan_counts_the_draft(demo):
    assert_holds_what_was_planned(demo, DEMO_MODEL, *FLAGS)
