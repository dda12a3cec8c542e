"""The warm-up's requests, and the kernels that they reach at GLM-5.2's sizes."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from glm_server.checkpoint.local import open_model
from glm_server.kernels.ops import load_ops
from glm_server.model.collectives import SingleRank
from glm_server.model.loading import Loader
from glm_server.model.standalone.paged_cache import PagedCache
from glm_server.planning.budget import SCORED_TOKENS
from glm_server.planning.geometry import PAGE
from glm_server.serving.warm_up import WarmUp

META = torch.device("meta")


def prompts_of(request):
    ids = request.body["input_ids"]
    return ids if isinstance(ids[0], list) else [ids]


def status(context, pool, most_waiting=1024):
    longest = min(context - 7, pool - 2 * PAGE - 1)
    return {"longest_prompt": longest, "cache_tokens": pool, "most_waiting": most_waiting}


@pytest.mark.parametrize(
    ("context", "pool", "most_waiting"),
    [(8192, 4096, 1024), (64, 256, 1024), (1 << 20, 1 << 20, 3), (16400, 16448, 1024)],
)
def test_every_request_can_be_admitted(context, pool, most_waiting):
    facts = status(context, pool, most_waiting)
    for request in WarmUp(8192, 128, 2048, compiles=True).requests(facts):
        assert len(prompts_of(request)) <= most_waiting
        # sglang admits a prompt with a page to spare, and with room for its reply.
        assert max(map(len, prompts_of(request))) <= min(facts["longest_prompt"], pool - PAGE - 7)


def steps_of(requests, chunk):
    """Each prefill's spans, as sglang forms them from a batch and its prefix cache."""
    seen = []
    for request in requests:
        spans, room = [], chunk
        for ids in prompts_of(request):
            done = max((len(it) for it in seen if it == ids[: len(it)]), default=0) // PAGE * PAGE
            while done < len(ids):
                count = min(len(ids) - done, room)
                spans.append((count, done := done + count))
                if not (room := room - count):
                    yield spans
                    spans, room = [], chunk
        seen += prompts_of(request)
        if spans:
            yield spans


def random_steps(chunk, requests, context, count):
    draw = random.Random(0)
    for _ in range(count):
        total = round(chunk ** draw.random())
        cuts = draw.sample(
            range(1, total), min(draw.choice([0, 0, 1, 5, 90]), total - 1, requests - 1)
        )
        ends = [0, *sorted(cuts), total]
        counts = [end - start for start, end in itertools.pairwise(ends)]
        yield [(n, n + draw.choice([0, 64, 4096, context // 2, context - chunk])) for n in counts]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "shards", "requests"), [(1, 1, 1), (3, 3, 128), (8, 2, 2), (4, 1, 128)]
)
def test_no_prefill_needs_a_kernel_that_the_warm_up_did_not(hollow, tp, shards, requests):
    from glm_server.kernels.triton.runtime.launch import Target, recording
    from glm_server.kernels.triton.runtime.precompile import variants_of

    chunk, context = 8192, 1 << 18
    loader = Loader(
        open_model(hollow), load_ops("triton"), META, torch.bfloat16, 64, SingleRank(tp)
    )
    decoder = replace(loader, shard_ranks=SingleRank(shards)).decoder()
    decoder = replace(decoder, layers=decoder.layers[2:4])  # dense with an indexer, then experts
    cache = PagedCache(decoder, 1, context, torch.bfloat16, META)

    def variants(steps):
        with recording(Target("RTX PRO 6000", 120, 188)) as launches:
            for spans in steps:
                each = torch.zeros(sum(n for n, _ in spans), dtype=torch.int64, device=META)
                longest = max(length for _, length in spans)
                step = replace(
                    cache.step(each, each), is_prefill=True, spans=spans, max_length=longest
                )
                hidden = decoder.final_norm(decoder(decoder.embed(each), step))
                decoder.head.logits(hidden[:SCORED_TOKENS])
        return {(it.name, str(it.source[2])) for it in variants_of(launches, 120)}

    warm_up = WarmUp(chunk, requests, 2048, compiles=True).requests(status(context, context))
    warm = variants(steps_of(warm_up, chunk))
    assert variants(random_steps(chunk, requests, context, 150)) - warm == set()
