"""What the self-check runs: one operation each, on random inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from glm_server.checkpoint import full_size
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, ROPE
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import samples
from glm_server.kernels.matrix import FeedForward, PackedMatrix
from glm_server.kernels.ops import Ops
from glm_server.kernels.pinning import pinned_bytes
from glm_server.kernels.reference.attention import read_latent
from glm_server.kernels.reference.indexer import read_index_keys
from glm_server.kernels.routing_rule import RoutingRule
from glm_server.kernels.slot_table import SlotTable
from glm_server.planning.geometry import INDEX_PAGE_BYTES, PAGE

# Rounding to bf16 costs about 2e-3, and a matmul rounds its scales, weights and result.
_ROUNDED_ONCE, _MATMUL, _TWO_MATMULS = 4e-3, 6e-3, 1e-2
# Sums in another order may swap the last few keys, or round a value to the next e4m3.
_NEAR_TIES = 2e-3


@dataclass(frozen=True)
class Case:
    name: str
    make_inputs: Callable[[], tuple[Tensor, ...]]  # new values each time, of the same shapes
    run: Callable[..., Tensor]  # takes an Ops and the inputs
    tolerance: float
    error: Callable[[Tensor, Tensor], float] = samples.relative_error


@dataclass(frozen=True)
class Sizes:
    """The counts of tokens are chosen to reach different kernels and tiles."""

    hidden: int = full_size.HIDDEN
    expert_hidden: int = 1024  # in the cases that each type of weights gets
    experts: int = 16
    topk: int = full_size.TOPK
    expert_tokens: tuple[int, ...] = 1, 150
    layer_tokens: tuple[int, ...] = 1, 5, 13, 60, 600
    attention_tokens: tuple[int, ...] = 1, 5, 40, 600
    prompt_runs: tuple[int, int, int] = 201, 1, 101


CARD_SIZES = Sizes()


def all_cases(device: torch.device, sizes: Sizes) -> Iterator[Case]:
    for name in QUANT_TYPES:
        yield from _type_cases(name, sizes, device)
    yield from _layer_cases(("Q4_K", "Q4_K", "Q5_K"), sizes, device)
    yield from _layer_cases(("IQ2_XXS", "Q8_0", "IQ4_XS"), sizes, device)
    for cache_dtype in (torch.bfloat16, torch.uint8):
        yield from _attention_cases(cache_dtype, sizes, device)
    yield from _indexer_cases(sizes, device)
    yield from _norm_cases(sizes, device)
    yield from _route_cases(device)
    yield from _slot_cases(device)


def _weights(
    name: str, stack: int, rows: int, columns: int, device: torch.device
) -> Callable[..., PackedMatrix]:
    quant = QUANT_TYPES[name]
    blocks = samples.random_blocks(quant, stack, rows, columns, device)
    return functools.cache(lambda ops: samples.loaded(ops, quant, blocks))


def _experts_case(
    name: str, parts: list[Callable[..., PackedMatrix]], x: Tensor, experts: int, choices: int
) -> Case:
    def make_inputs() -> tuple[Tensor, ...]:
        ids, weights = samples.random_routes(len(x), experts, choices, x.device)
        ids[-1, -1] = -1
        return torch.randn_like(x), ids, weights

    def run(ops: Ops, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate, up, down, *shared = (part(ops) for part in parts)
        return ops.experts(
            x, gate, up, down, ids, weights, 2.5, cast(FeedForward, tuple(shared)) or None
        )

    return Case(f"experts {name}, {len(x)} tokens", make_inputs, run, _TWO_MATMULS)


def _type_cases(name: str, sizes: Sizes, device: torch.device) -> Iterator[Case]:
    matrix = _weights(name, 1, 40, 768, device)
    yield Case(
        f"embed {name}",
        lambda: (torch.randperm(40, device=device),),
        lambda ops, ids: ops.embed(ids, matrix(ops), torch.bfloat16),
        0,
    )
    yield Case(
        f"dequantize {name}", tuple, lambda ops: ops.dequantize(matrix(ops), torch.bfloat16), 0
    )
    yield Case(
        f"linear {name}",
        lambda: (torch.randn(3, 768, dtype=torch.bfloat16, device=device),),
        lambda ops, x: ops.linear(x, [matrix(ops)]),
        _MATMUL,
    )
    wide = sizes.expert_hidden
    parts = [_weights(name, 4, *shape, device) for shape in ((256, wide), (256, wide), (wide, 256))]
    for tokens in sizes.expert_tokens:
        x = torch.empty(tokens, wide, dtype=torch.bfloat16, device=device)
        yield _experts_case(name, parts, x, 4, 2)


def _layer_cases(types: tuple[str, str, str], sizes: Sizes, device: torch.device) -> Iterator[Case]:
    hidden, experts = sizes.hidden, sizes.experts
    name = "/".join(types)
    shapes = list(zip(types, (256, 256, hidden), (hidden, hidden, 256), strict=True))
    routed = [_weights(kind, experts, rows, columns, device) for kind, rows, columns in shapes]
    gate, up, down = (_weights(kind, 1, rows, columns, device) for kind, rows, columns in shapes)

    def linear(ops: Ops, x: Tensor) -> Tensor:
        ops.prefetch(gate(ops).data)
        return ops.linear(x, [gate(ops), up(ops)])

    for tokens in sizes.layer_tokens:
        x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=device)
        yield _experts_case(name, [*routed, up, gate, down], x, experts, 8)
        for kind, run, tolerance in (
            ("linear", linear, _MATMUL),
            ("mlp", lambda ops, x: ops.gated_mlp(x, gate(ops), up(ops), down(ops)), _TWO_MATMULS),
        ):
            make_inputs = functools.partial(lambda x: (torch.randn_like(x),), x)
            yield Case(f"{kind} {name}, {tokens} tokens", make_inputs, run, tolerance)


def _attention_cases(
    cache_dtype: torch.dtype, sizes: Sizes, device: torch.device
) -> Iterator[Case]:
    topk = sizes.topk
    kind, size = "fp8" if cache_dtype == torch.uint8 else "bf16", 4 * topk
    cache = samples.random_latent_cache(size, cache_dtype, device)
    cache[0] = 0xFF if cache_dtype == torch.uint8 else torch.nan  # page 0 is for padding

    def rows() -> tuple[Tensor, ...]:
        values = torch.randn(77, LATENT + ROPE, dtype=torch.bfloat16, device=device)
        return torch.randperm(77, device=device), values

    def queries(tokens: int, heads: int) -> tuple[Tensor, ...]:
        slots = torch.randint(PAGE, size, (tokens, topk), dtype=torch.int32, device=device)
        slots[torch.rand(tokens, topk, device=device) < 0.1] = -1
        slots[1::3, : topk // 2] = slots[2::3, topk // 3 :] = slots[3::50] = -1
        return torch.randn(tokens, heads, LATENT + ROPE, device=device).bfloat16(), slots

    def attend(ops: Ops, query: Tensor, slots: Tensor) -> Tensor:
        return ops.sparse_attention(query[..., :LATENT], query[..., LATENT:], cache, slots, 1 / 16)

    cos_sin, norms = samples.rope_table(600, device), torch.randn(2, LATENT, device=device).unbind()
    stacks = {
        heads: [_weights("Q8_0", heads, *shape, device) for shape in ((LATENT, 192), (256, LATENT))]
        for heads in (8, 16)
    }

    def split(ops: Ops, slots: Tensor, rows: Tensor) -> Tensor:
        written = samples.empty_latent_cache(len(slots), cache_dtype, device)
        latents = torch.cat([rows[:, ROPE:], rows], dim=1)
        query = ops.split_latents(
            latents, (norms[0], norms[1]), 1e-5, cos_sin, slots, written, slots
        )
        return torch.cat([query, read_latent(written, slots)], dim=1)

    def absorbed(ops: Ops, query: Tensor, slots: Tensor) -> Tensor:
        keys, values = (stack(ops) for stack in stacks[query.shape[1]])
        q_latent, at = ops.per_head(query[..., :192], keys), torch.arange(len(query), device=device)
        return ops.attend(
            q_latent, query[..., LATENT:], cos_sin, at.flip(0), cache, slots, 1 / 16, values
        )

    def in_shards(ops: Ops, query: Tensor, slots: Tensor) -> Tensor:
        both, at = (
            (query[..., :LATENT], query[..., LATENT:]),
            torch.arange(len(query), device=device),
        )
        parts = [
            ops.attend_partial(
                *both, cos_sin, at, cache, ops.shard_rows_of(slots, shard, 3), 1 / 16
            )
            for shard in range(3)
        ]
        results, log_sums = (torch.stack(each, 2) for each in zip(*parts, strict=True))
        return ops.merge_heads(results, log_sums, stacks[query.shape[1]][1](ops))

    for tokens in sizes.attention_tokens[::2]:
        name = f"attention in shards {kind}, {tokens} tokens"
        yield Case(name, functools.partial(queries, tokens, 8), in_shards, _TWO_MATMULS)
    yield Case(f"split_latents {kind}", rows, split, _ROUNDED_ONCE)
    for tokens, heads in zip(sizes.attention_tokens, (8, 16, 8, 8), strict=True):
        name = f"sparse_attention {kind}, {heads} heads, {tokens} tokens"
        yield Case(name, functools.partial(queries, tokens, heads), attend, _ROUNDED_ONCE)
        name = name.replace("sparse_attention", "per_head and attend")
        yield Case(name, functools.partial(queries, tokens, heads), absorbed, _TWO_MATMULS)


def _indexer_cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    topk = sizes.topk
    length = 72 * topk  # three rounds of the tournament
    cos_sin, table = samples.rope_table(length, device), samples.scattered_pages(3, length, device)
    cache = samples.random_index_cache(3 * length // PAGE + 1, device)

    def keys() -> tuple[Tensor, ...]:
        norm = torch.randn(2, INDEX_DIM, device=device)
        values = torch.randn(2 * PAGE, INDEX_DIM, dtype=torch.bfloat16, device=device)
        return torch.randperm(2 * PAGE, device=device), values, *norm

    def store(ops: Ops, slots: Tensor, keys: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        written = torch.zeros(2, INDEX_PAGE_BYTES, dtype=torch.uint8, device=device)
        ops.store_index_keys(written, slots, keys, weight, bias, cos_sin, slots + 5)
        return read_index_keys(written, slots)

    def batch(counts: tuple[int, ...]) -> tuple[Tensor, ...]:
        ends = torch.tensor([topk + 2, 5 * topk, length - 1])[torch.randperm(3)].tolist()
        runs = [torch.arange(end - count, end) for end, count in zip(ends, counts, strict=True)]
        requests = torch.arange(3).repeat_interleave(torch.tensor(counts))
        queries = torch.randn(len(requests), INDEX_HEADS, INDEX_DIM).bfloat16()
        inputs = queries, torch.randn(len(requests), INDEX_HEADS), torch.cat(runs), requests
        return tuple(tensor.to(device) for tensor in inputs)

    def select(ops: Ops, queries: Tensor, weights: Tensor, at: Tensor, owners: Tensor) -> Tensor:
        chosen = ops.select_keys(queries, weights, cos_sin, at, cache, table, owners, length, topk)
        return ops.locate(chosen, table, owners)

    yield Case("store_index_keys", keys, store, _NEAR_TIES)
    for counts in (1, 1, 1), sizes.prompt_runs:
        name = f"select_keys and locate, {sum(counts)} tokens"
        yield Case(
            name, functools.partial(batch, counts), select, _NEAR_TIES, samples.share_missing
        )


def _norm_cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    hidden = sizes.hidden
    weight, projection = torch.randn(hidden, device=device), torch.randn(256, hidden, device=device)

    def pair(tokens: int) -> tuple[Tensor, ...]:
        return torch.randn(2, tokens, hidden, device=device).bfloat16().unbind()

    def norm(ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        normed, total, projected = ops.add_norm(x, residual, weight, 1e-5, projection)
        assert projected is not None
        return torch.cat([normed, total, projected * hidden**-0.5], dim=1)

    for tokens in sizes.attention_tokens:
        yield Case(f"add_norm, {tokens} tokens", functools.partial(pair, tokens), norm, _NEAR_TIES)


def _route_cases(device: torch.device) -> Iterator[Case]:
    bias = torch.randn(256, device=device) / 10  # now: like any weight, it is read before the wait

    def route(rule: RoutingRule, ops: Ops, logits: Tensor) -> Tensor:
        """Each expert's weight. Two that nearly tie may be listed in either order."""
        ids, weights = ops.route(logits, bias, rule)
        matrices = torch.arange(256 * rule.own_pieces, device=device)
        return ((ids[..., None] == matrices) * weights[..., None]).sum(1)

    rules = {
        "1 group": RoutingRule(8),
        "8 groups": RoutingRule(8, 8, 3, normalized=False),
        "in pieces": RoutingRule(8, pieces=8, ranks=3, rank=1),
    }
    for name, rule in rules.items():
        run = functools.partial(route, rule)
        yield Case(f"route, {name}", lambda: (torch.randn(9, 256, device=device),), run, 1e-5)


def _slot_cases(device: torch.device) -> Iterator[Case]:
    sizes, table = (4096, 1 << 16, 4), SlotTable.empty(32, 5, device)
    ram = pinned_bytes(32 * sum(sizes), device).random_(256)

    def steps() -> tuple[Tensor, ...]:
        return (torch.randint(32, (4, 2, 4), dtype=torch.int32, device=device),)

    def fetch(ops: Ops, steps: Tensor) -> Tensor:
        for field, empty in (table.slot_of, -1), (table.expert_in, -1), (table.used_at, 0):
            field.fill_(empty)
        slots, staging = (
            torch.zeros(n * sum(sizes), dtype=torch.uint8, device=device) for n in (5, 32)
        )
        for ids in steps:
            _, copies = ops.admit_experts(ids, ids[:, 0].long(), table, True, True)
            for listed, *ends in zip(
                copies, (ram, ram, slots), (slots, staging, staging), strict=True
            ):
                ops.copy_experts(listed, ends[0], ends[1], sizes)
        return torch.cat([slots, staging]).float()

    yield Case("admit_experts and copy_experts", steps, fetch, 0)
