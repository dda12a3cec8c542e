"""What is timed. Each workload is built only when its turn comes, since weights are large."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from glm_server.bench.kernels import peers
from glm_server.bench.kernels.peers import Peers
from glm_server.bench.timing import Call, copies_to_leave_cache
from glm_server.checkpoint import full_size
from glm_server.checkpoint.dimensions import INDEX_DIM, INDEX_HEADS, LATENT, ROPE
from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import reference, samples
from glm_server.kernels import triton as ops
from glm_server.kernels.matrix import PackedMatrix
from glm_server.planning.geometry import PAGE

_EXPERT_TYPES = ("Q4_K", "Q5_K"), ("IQ2_XXS", "IQ3_XXS")


@dataclass(frozen=True)
class Workload:
    name: str
    tokens: int
    calls: list[Call]  # ours, each on its own copy of the data, to miss L2
    error: Callable[[], float]  # of the first call's result
    least_bytes: int  # that any implementation must read
    peers: Callable[[], dict[str, list[Call]]] = field(default=dict)


@dataclass(frozen=True)
class Bench:
    device: torch.device
    peers: Peers = field(default_factory=Peers)

    def suite(self, tp: int) -> Iterator[Workload]:
        for layer, (rows, columns) in full_size.dense_layers(tp).items():
            sizes = (1, 32) if layer == "head" else (1, 32, 2048)
            yield from self.dense(layer, "Q8_0", rows, columns, sizes)
        width = full_size.EXPERT_WIDTH // tp
        for types in _EXPERT_TYPES:
            yield from self.experts(
                types, full_size.EXPERTS, width, full_size.HIDDEN, (1, 32, 2048, 4096)
            )
        for dtype in torch.bfloat16, torch.uint8:
            yield from self.attention(
                dtype, full_size.HEADS // tp, full_size.TOPK, (1, 32, 128, 2048)
            )
        for tokens, length in (1, 8192), (1, 131072), (32, 8192), (2048, 32768):
            yield self.indexer(tokens, length, full_size.TOPK)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def dense(
        self, layer: str, kind: str, rows: tuple[int, ...], columns: int, sizes: tuple[int, ...]
    ) -> Iterator[Workload]:
        quant = QUANT_TYPES[kind]
        blocks = samples.random_blocks(quant, 1, sum(rows), columns, self.device)
        parts = [samples.loaded(ops, quant, some) for some in blocks.split(list(rows), dim=1)]
        copies = range(max(2, copies_to_leave_cache(blocks.nbytes, self.device)))
        ours = [[replace(part, data=part.data.clone()) for part in parts] for _ in copies]
        weights = torch.cat([ops.dequantize(part, torch.bfloat16)[0] for part in parts])

        def error(x: Tensor) -> float:
            return samples.relative_error(ops.linear(x, parts), x.float() @ weights.float().T)

        def others(x: Tensor) -> dict[str, list[Call]]:
            calls: dict[str, list[Call]] = {
                "cuBLAS": [partial(torch.mm, x, weights.clone().T) for _ in copies]
            }
            if (gguf := self.peers.gguf) and peers.knows(quant):
                calls["sglang"] = [
                    peers.gguf_linear(gguf, x, blocks[0].clone(), quant) for _ in copies
                ]
            return calls

        for tokens in sizes:
            x = self._normal(tokens, columns)
            calls: list[Call] = [partial(ops.linear, x, copy) for copy in ours]
            name = f"{layer} {kind} {sum(rows)}x{columns}"
            yield Workload(
                name, tokens, calls, partial(error, x), blocks.nbytes, partial(others, x)
            )

    def experts(
        self, types: tuple[str, str], experts: int, width: int, hidden: int, sizes: tuple[int, ...]
    ) -> Iterator[Workload]:
        up_type, down_type = (QUANT_TYPES[name] for name in types)
        gate_up = samples.random_blocks(up_type, experts, 2 * width, hidden, self.device)
        down_blocks = samples.random_blocks(down_type, experts, hidden, width, self.device)
        gate, up = (samples.loaded(ops, up_type, half) for half in gate_up.chunk(2, dim=1))
        down = samples.loaded(ops, down_type, down_blocks)
        expert_bytes = gate_up[0].nbytes + down_blocks[0].nbytes

        def error(x: Tensor, ids: Tensor, weights: Tensor) -> float:
            result = ops.experts(x, gate, up, down, ids, weights, 1.0)[:2]
            return samples.relative_error(
                result, _experts_in_fp32(x[:2], gate, up, down, ids, weights)
            )

        def others(x: Tensor, routes: list[tuple[Tensor, Tensor]]) -> dict[str, list[Call]]:
            calls: dict[str, list[Call]] = {}
            if each := routes[0][0].numel() // experts // 2 * 2:
                # The two matmuls alone, with every expert given the same number of tokens.
                a, b = self._normal(experts, each, hidden), self._normal(experts, each, width)
                c, d = (
                    self._normal(experts, 2 * width, hidden),
                    self._normal(experts, hidden, width),
                )
                calls["cuBLAS"] = [lambda: (a @ c.mT, b @ d.mT)]
            if (gguf := self.peers.gguf) and peers.knows(up_type) and peers.knows(down_type):
                layers = [(gate_up, up_type), (down_blocks, down_type)]
                theirs = [peers.gguf_experts(gguf, x, ids, layers) for ids, _ in routes]
                calls["sglang"] = [call for call in theirs if call]
            return calls

        for tokens in sizes:
            x = self._normal(tokens, hidden)
            copies = copies_to_leave_cache(tokens * full_size.CHOICES * expert_bytes, self.device)
            routes = [
                samples.random_routes(tokens, experts, full_size.CHOICES, self.device)
                for _ in range(max(2, copies))
            ]
            chosen = sum(len(ids.cpu().unique()) for ids, _ in routes) / len(routes)
            yield Workload(
                f"experts {'/'.join(types)} {width}x{hidden}",
                tokens,
                [partial(ops.experts, x, gate, up, down, *route, 1.0) for route in routes],
                partial(error, x, *routes[0]),
                int(chosen * expert_bytes),
                partial(others, x, routes),
            )

    def attention(
        self, dtype: torch.dtype, heads: int, topk: int, sizes: tuple[int, ...]
    ) -> Iterator[Workload]:
        """Up to 256 tokens are separate requests. More are one prompt, 16 times top-k long."""
        cache = samples.random_latent_cache(
            max(16, 2 * min(max(sizes), 256)) * topk, dtype, self.device
        )

        def attend(query: Tensor, slots: Tensor) -> Tensor:
            return ops.sparse_attention(
                query[..., :LATENT], query[..., LATENT:], cache, slots, 1 / 16
            )

        def error(query: Tensor, slots: Tensor) -> float:
            wide = query[:8].float().split(LATENT, dim=-1)
            expected = reference.sparse_attention(wide[0], wide[1], cache, slots[:8], 1 / 16)
            return samples.relative_error(attend(query, slots)[:8], expected)

        def others(query: Tensor, choices: list[Tensor]) -> dict[str, list[Call]]:
            if not self.peers.sparse_mla or dtype == torch.uint8:
                return {}
            lengths = choices[0].new_full((len(query),), topk)
            theirs = partial(self.peers.sparse_mla, query, cache, topk_length=lengths)
            return {"sglang": [partial(theirs, slots, 1 / 16) for slots in choices]}

        for tokens in sizes:
            query = self._normal(tokens, heads, LATENT + ROPE)
            if tokens <= 256:
                rows = tokens * topk
                order = torch.randperm(len(cache), device=self.device)
                picks = order.split(rows)[
                    : copies_to_leave_cache(rows * cache[0].nbytes, self.device)
                ]
            else:
                rows = 16 * topk
                picks = (torch.rand(tokens, rows, device=self.device).topk(topk).indices,)
            choices = [pick.view(tokens, topk).sort().values.int() for pick in picks]
            yield Workload(
                f"attention {'fp8' if dtype == torch.uint8 else 'bf16'} {heads} heads",
                tokens,
                [partial(attend, query, slots) for slots in choices],
                partial(error, query, choices[0]),
                rows * cache[0].nbytes,
                partial(others, query, choices),
            )

    def indexer(self, tokens: int, length: int, topk: int) -> Workload:
        requests = tokens if tokens <= 256 else 1
        table = samples.scattered_pages(requests, length, self.device)
        cache = samples.random_index_cache(requests * length // PAGE + 1, self.device)
        token = torch.arange(tokens, device=self.device)
        queries = (
            self._normal(tokens, INDEX_HEADS, INDEX_DIM),
            self._normal(tokens, INDEX_HEADS).float(),
        )
        before = (
            *queries,
            samples.rope_table(length, self.device),
            length - 1 - token.flip(0) // requests,
        )
        after = table, token % requests, length, topk

        def error() -> float:
            chosen = ops.select_keys(*before, cache, *after)
            return samples.share_missing(chosen, reference.select_keys(*before, cache, *after))

        copies = copies_to_leave_cache(cache.nbytes, self.device) if tokens <= 256 else 1
        calls: list[Call] = [
            partial(ops.select_keys, *before, cache.clone(), *after) for _ in range(copies)
        ]
        return Workload(f"indexer and top-k, context {length}", tokens, calls, error, cache.nbytes)


def _experts_in_fp32(
    x: Tensor,
    gate: PackedMatrix,
    up: PackedMatrix,
    down: PackedMatrix,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    def chosen(matrix: PackedMatrix) -> Tensor:
        picked = matrix.data[ids[: len(x)].flatten()]
        stack = ops.dequantize(replace(matrix, stack=len(picked), data=picked), torch.float32)
        return stack.unflatten(0, (len(x), -1))

    column = x.float()[:, None, :, None]
    outputs = chosen(down) @ (silu(chosen(gate) @ column) * (chosen(up) @ column))
    return (outputs[..., 0] * weights[: len(x), :, None]).sum(1)
