"""Our decoder, in the shape that sglang's model runner calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor, nn

from glm_server.model.decoder import Decoder, NextN, VocabularyShard
from glm_server.model.step import LayerState


class _Head:
    """Our LM head. It has no `weight`, so sglang calls its `quant_method.apply` for the logits."""

    def __init__(self, vocabulary: VocabularyShard) -> None:
        self.vocabulary, self.quant_method = vocabulary, self

    def apply(self, head: _Head, hidden: Tensor, bias: None = None) -> Tensor:
        return self.vocabulary.logits(hidden)


class _Served(nn.Module):
    shared_experts_config = SharedExpertsConfig(fusion_disabled=True)

    def __init__(self, config: Any, layers: range) -> None:
        super().__init__()
        self.config, self.start_layer, self.end_layer = config, layers.start, layers.stop
        self.logits_processor = LogitsProcessor(config)


class ServedDecoder(_Served):
    def __init__(self, config: Any, decoder: Decoder, layers: range) -> None:
        super().__init__(config, layers)
        self.decoder = decoder
        self.lm_head = _Head(decoder.head) if decoder.head else None
        self._sends_selection = not decoder.layers[0].config.runs_indexer(layers.stop)

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return lambda ids: self.decoder.embed(ids).hidden

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: Any,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        decoder = self.decoder
        if decoder.embedding and input_embeds is not None:
            state = LayerState(input_embeds.to(decoder.embedding.dtype))
        elif decoder.embedding:
            state = decoder.embed(input_ids)
        else:
            sent = pp_proxy_tensors.tensors
            state = LayerState(sent["hidden_states"], sent["residual"], sent.get("topk_indices"))
        state = decoder(state, get_attn_backend().step_of(forward_batch, positions))
        if self.lm_head:
            hidden = decoder.final_norm(state)
            return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)
        selection = {"topk_indices": state.selection} if self._sends_selection else {}
        sums = {"hidden_states": state.hidden, "residual": state.residual}
        return PPProxyTensors(sums | selection)


class ServedDraft(_Served):
    def __init__(self, config: Any, next_n: NextN) -> None:
        super().__init__(config, range(1))
        self.next_n = next_n

    def share_vocabulary(self, target: ServedDecoder) -> None:
        assert target.decoder.embedding
        self.embedding, self.lm_head = target.decoder.embedding, target.lm_head

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        step = get_attn_backend().step_of(forward_batch, positions)
        embedded, previous = self.embedding.embed(input_ids), forward_batch.spec_info.hidden_states
        hidden = self.next_n(embedded, previous, step)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)
