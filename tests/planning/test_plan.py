import itertools
import json
import re

import pytest

from glm_server.base.errors import Refusal
from glm_server.checkpoint.local import open_model
from glm_server.planning.budget import Workload, budget_of
from glm_server.planning.plan import make_plan
from glm_server.planning.remedies import remedies_for
from glm_server.planning.sizes import GIB, parse_cards
from synthetic.gguf_writer import write_gguf
from tests.support.servers import assert_refused, run_cli


@pytest.fixture(scope="module")
def planned(hollow):
    model = open_model(hollow)
    return lambda cards, **load: make_plan(model, parse_cards(cards), Workload(**load))


@pytest.mark.parametrize(
    ("cards", "split"),
    [
        ("8x96", (8, 1)),
        ("4x96", (4, 1)),
        ("3x96", (3, 1)),
        ("6x96", (6, 1)),
        ("7x96", (7, 1)),
        ("6x48", (1, 6)),
        ("96,96,96,48", (2, 2)),
    ],
)
def test_the_split_it_chooses(planned, cards, split):
    plan = planned(cards)
    assert plan.fits
    assert (plan.tp, plan.pp) == split


@pytest.mark.parametrize(
    ("cards", "load", "split"),
    [
        ("8x96", {"hosts": 2}, (4, 2)),
        ("6x96", {"hosts": 2}, (3, 2)),
        ("6x96", {"hosts": 3}, (2, 3)),
        ("8x96", {"hosts": 2, "tp": 4}, (4, 2)),
        ("8x96", {"hosts": 2, "tp": 8}, (8, 1)),
        ("8x96", {"hosts": 2, "mtp": True}, (8, 1)),
        ("6x96", {"mtp": True}, (6, 1)),
    ],
)
def test_the_split_across_hosts_and_for_drafting(planned, cards, load, split):
    plan = planned(cards, **load)
    assert (plan.tp, plan.pp, plan.fits) == (*split, True)


@pytest.mark.parametrize(
    ("cards", "load", "tp", "shards", "tokens"),
    [
        ("3x96", {"mtp": True, "context": 128 << 10}, 3, 1, 128 << 10),
        ("6x96", {"mtp": True, "context": 128 << 10}, 6, 1, 128 << 10),
        ("4x96", {"tp": 4, "context": 1 << 20}, 4, 4, 1_200_000),
        ("8x96", {"tp": 8, "shards": 8}, 8, 8, 4_300_000),
        ("4x96", {"context": 128 << 10, "conversations": 5}, 4, 2, 5 << 17),
    ],
)
def test_it_takes_the_fewest_shards_that_hold_the_context(planned, cards, load, tp, shards, tokens):
    plan = planned(cards, **load)
    assert (plan.fits, plan.tp, plan.pp, plan.shards) == (True, tp, 1, shards)
    assert plan.max_tokens >= tokens


@pytest.mark.parametrize(("conversations", "cache"), [(8, "auto"), (16, "fp8_e4m3")])
def test_a_plan_for_a_team_shows_its_alternatives(hollow, conversations, cache):
    command = "plan", hollow, "--gpus=4x96", "--context=128k", f"--conversations={conversations}"
    facts = json.loads(run_cli(*command, "--json").stdout)
    (chosen,) = (row for row in facts["alternatives"] if row["chosen"])
    assert (chosen["cache_shards"], chosen["kv_cache_dtype"]) == (4, cache)
    assert chosen["conversations"] >= conversations > facts["alternatives"][0]["conversations"]
    assert chosen["collectives_per_token"] == 4 * 78 + 2
    assert ("fp8" in facts["reason"]) == (cache != "auto")
    text = run_cli(*command).stdout
    assert facts["reason"] in text and "TP  PP  Shards  Cache" in text


@pytest.mark.parametrize(
    ("cards", "ram", "fits"), [("2x96", 96, True), ("96", 256, True), ("96", 64, False)]
)
def test_experts_in_ram(planned, cards, ram, fits):
    plan = planned(cards, expert_ram=ram * GIB, context=128 << 10)
    assert (plan.fits, plan.expert_ram_bytes <= ram * GIB) == (fits, True)
    if fits:  # no room is left for one more slot
        more = planned(
            cards,
            expert_ram=ram * GIB,
            context=128 << 10,
            shards=1,
            expert_slots=plan.offload.slots + 1,
        )
        assert plan.offload.slots > 32
        assert not more.fits


@pytest.mark.parametrize("cards", ["96", "2x96"])
def test_a_plan_that_does_not_fit_names_the_least_expert_ram(planned, cards):
    remedies = "\n".join(remedies_for(planned(cards, context=128 << 10)))
    size = int(re.search(r"--expert-ram (\d+)GiB", remedies)[1])
    plans = (planned(cards, context=128 << 10, expert_ram=it * GIB) for it in (size - 1, size))
    assert [plan.fits for plan in plans] == [False, True]


def test_each_host_gives_its_first_cards(planned):
    plan = planned("2x96 + 8GiB + 2x90 + 8GiB", hosts=2, tp=2)
    assert [stage.memory for stage in plan.stages] == [96 * GIB, 90 * GIB]


def test_a_file_with_no_nextn_block_cannot_draft(tiny_file):
    assert_refused(run_cli("serve", tiny_file, "--mtp", "--dry-run"), "no NextN block")


@pytest.mark.parametrize(("gpus", "status"), [("4x96GiB", 0), ("8x96GiB", 0), ("2x96GiB", 1)])
def test_the_commands_json_and_status(hollow, gpus, status):
    result = run_cli("plan", hollow, "--gpus", gpus, "--json")
    facts = json.loads(result.stdout)
    assert (result.returncode, facts["fits"]) == (status, not status)
    assert 234e9 < facts["weight_bytes_per_gpu"] * int(gpus[0]) < 250e9
    assert facts["kv_bytes_per_token"] == 78 * 576 * 2 + 21 * 132
    assert (facts["max_tokens"] > 300_000) == facts["fits"]


def test_inspect(hollow):
    facts = json.loads(run_cli("inspect", hollow, "--json").stdout)
    assert (facts["tensor_count"], round(facts["tensor_bytes"] / 1e9)) == (1809, 238)
    assert facts["config"]["indexer_types"].count("full") == 21
    assert facts["types"]["ffn_down_exps"] == {"IQ3_XXS": 71, "IQ4_XS": 4, "Q3_K": 1}
    text = run_cli("inspect", hollow).stdout
    assert "GLM-5.2 or 5.3" in text and "\nShards  " in text


def test_an_fp8_cache_is_charged_its_scaled_row(planned):
    assert planned("8x96", fp8_cache=True).stages[0].cache_bytes_per_token == 78 * 656 + 21 * 132


def test_ranks_hold_one_model_besides_what_they_repeat(planned):
    whole, share = (planned("8x96", tp=tp).stages[0].weights for tp in (1, 8))
    assert 8 * (share.bytes - share.repeated) + share.repeated == whole.bytes


def test_the_shortfall_is_exactly_what_is_missing(planned):
    short = planned("4x96", tp=4, shards=1, context=1 << 19)
    for extra, fits in ((short.shortfall, True), (short.shortfall - 1, False)):
        assert make_plan(short.model, [96 * GIB + extra] * 4, short.asked).fits == fits


def test_remedies_are_those_that_work(planned):
    plan = planned("4x96", tp=4, shards=1, context=1 << 19)
    remedies = "\n".join(remedies_for(plan))
    assert "fp8_e4m3" in remedies
    assert f"--context {plan.max_tokens - 128}" in remedies
    assert "--tp 4 --pp 1 --cache-shards 2" in remedies
    assert remedies_for(planned("2x96"))[0] == "more cards: 1 more of 96.0 GiB"


def test_no_other_cuts_leave_more_tokens(tiny_file):
    model, load = open_model(tiny_file), Workload(tp=1, pp=3)
    cards = [7 * GIB, 5 * GIB + (100 << 20), 6 * GIB]

    def tokens(*cuts):
        spans = itertools.starmap(range, itertools.pairwise((0, *cuts, 4)))
        return min(
            budget_of(model, load, 1, *stage).tokens for stage in zip(spans, cards, strict=True)
        )

    best = max(itertools.starmap(tokens, itertools.combinations(range(1, 4), 2)))
    assert make_plan(model, cards, load).max_tokens == best > 0


@pytest.mark.parametrize(
    ("load", "phrase"),
    [
        ({"tp": 8}, "needs 8 cards"),
        ({"tp": 4, "shards": 3}, "one of 1, 2, 4"),
        ({"shards": 5}, "must divide"),
        ({"pp": 2, "shards": 4}, "must divide the cards that share a layer, and those are 2"),
        ({"expert_slots": 8}, "give --expert-ram"),
        ({"expert_ram": GIB, "expert_slots": 257}, "at most 256"),
        ({"expert_ram": GIB, "pp": 2}, "leave out --pp"),
        ({"context": 1 << 21}, "1,048,576"),
        ({"mtp": True, "pp": 2}, "cannot draft across pipeline stages"),
        ({"hosts": 2, "tp": 1, "pp": 3}, "cannot be spread over 2 hosts"),
    ],
)
def test_impossible_requests(planned, load, phrase):
    with pytest.raises(Refusal, match=phrase):
        planned("4x96", **load)


LLAMA = {
    "block_count": 32,
    "embedding_length": 4096,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
}
LITE = {
    "block_count": 27,
    "attention.head_count": 16,
    "attention.head_count_kv": 16,
    "attention.key_length": 192,
    "attention.value_length": 128,
}
LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
}


@pytest.mark.parametrize(
    ("keys", "size", "is_bound"),
    [
        (LLAMA, 16 * GIB, False),
        (LITE, 36_238_786_560, False),
        (LITE | LATENT, 27 * 576 * 2 * 131_072, False),
        (LLAMA | {"attention.head_count_kv": [8, 0, 0, 0] * 8}, 4 * GIB, False),
        (LLAMA | {"attention.sliding_window": 4096}, 16 * GIB, True),
        ({"block_count": 32, "embedding_length": 4096}, 64 * GIB, True),
    ],
)
def test_the_cache_of_other_architectures(tmp_path, keys, size, is_bound):
    metadata = {"general.architecture": "other"} | {f"other.{key}": v for key, v in keys.items()}
    command = (
        "plan",
        write_gguf(tmp_path / "m.gguf", metadata, {}),
        "--gpus",
        "96",
        "--context",
        "128k",
    )
    result = run_cli(*command)
    assert result.returncode == 1
    assert "cannot serve" in result.stdout
    assert f"{size:,} bytes" in result.stdout
    assert ("upper bound" in result.stdout) == is_bound


@pytest.mark.parametrize(
    ("option", "flag"),
    [({"mtp": True}, "--mtp"), ({"prefill_chunk": 16384}, "--chunked-prefill-size")],
)
def test_remedies_include_leaving_out_an_option(planned, option, flag):
    context = planned("4x96", tp=4).max_tokens // 2
    need = planned("4x96", tp=4, context=context).stages[0].needed(context + 128)
    plan = make_plan(
        planned("4x96").model, [need] * 4, Workload(4, context=context, shards=1, **option)
    )
    assert f"leaving out {flag}" in remedies_for(plan)
