"""Trains the demo from a fixed seed, and writes it into the package."""

from __future__ import annotations

import random
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from demo.dialogues import draw_example
from glm_server.demo.lines import DEMO_MODEL
from synthetic.gguf_writer import gguf_metadata, gguf_tensors, write_gguf
from synthetic.tokenizer import VOCABULARY_SIZE, build_tokenizer

STEPS, BATCH, LEARNING_RATE = 900, 8, 1.5e-3
TOP_K, PROMPT_TOKENS, TRUNK_LAYERS = 32, 48, 2
IGNORED = -100


def demo_config(layers: int) -> Any:
    # Eight heads and a width of 256 split across up to eight cards.
    return GlmMoeDsaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=128,
        intermediate_size=256,
        moe_intermediate_size=256,
        num_hidden_layers=layers,
        first_k_dense_replace=1,
        num_attention_heads=8,
        num_key_value_heads=8,
        q_lora_rank=64,
        qk_nope_head_dim=32,
        v_head_dim=32,
        n_routed_experts=8,
        num_experts_per_tok=2,
        index_topk=TOP_K,
        indexer_types=["full", "shared", "full"][:layers],
        max_position_embeddings=65536,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )


class NextN(glm.GlmMoeDsaDecoderLayer):
    """From the trunk's state at one token and the next token, predicts the one after."""

    def __init__(self) -> None:
        config = demo_config(TRUNK_LAYERS + 1)
        config._attn_implementation = "sdpa"
        super().__init__(config, TRUNK_LAYERS)
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = nn.RMSNorm(size, epsilon), nn.RMSNorm(size, epsilon)
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.shared_head = nn.ModuleDict({"norm": nn.RMSNorm(size, epsilon)})
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=config.initializer_range)

    def draft(self, trunk: Any, states: Tensor, next_ids: Tensor) -> Tensor:
        joined = torch.cat([self.enorm(trunk.embed_tokens(next_ids)), self.hnorm(states)], dim=-1)
        length = next_ids.shape[1]
        causal = torch.ones(length, length, dtype=torch.bool).tril().expand(len(states), 1, -1, -1)
        rotation = trunk.rotary_emb(states, torch.arange(length)[None])
        output, _ = self(self.eh_proj(joined), causal, position_embeddings=rotation)
        drafted: Tensor = self.shared_head["norm"](output)
        return drafted


@torch.no_grad()
def prefer_recent_keys(model: Any, nextn: NextN) -> None:
    """Sets both indexers to score a key by its distance alone, so any prompt length works.

    Channel 0 is kept positive from the embedding to the query. Rope then turns a constant query
    against a constant key, and its slow frequencies make their product fall with distance.
    """
    model.model.embed_tokens.weight[:, 0] = 0.1
    nextn.enorm.weight[0] = 1
    _pass_channel_zero(nextn.eh_proj.weight)
    slow_pairs = slice(12, 32, 2)
    for layer in (model.model.layers[0], nextn):
        attention, indexer = layer.self_attn, layer.self_attn.indexer
        layer.input_layernorm.weight[0] = attention.q_a_layernorm.weight[0] = 1
        _pass_channel_zero(attention.q_a_proj.weight)
        for parameter in indexer.parameters():
            parameter.zero_()
        indexer.wq_b.weight[slow_pairs, 0] = indexer.k_norm.bias[slow_pairs] = 1
        indexer.weights_proj.weight[0, 0] = 1


def _pass_channel_zero(weight: Tensor) -> None:
    weight[0], weight[0, 0] = 0, 0.1


def draw_batch(rng: random.Random, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Token ids, and the same with everything but the replies ignored."""
    rows, labels = [], []
    for _ in range(BATCH):
        prompt, reply = map(tokenizer.encode, draw_example(rng, tokenizer))
        prompt = prompt[-rng.randint(TOP_K, PROMPT_TOKENS) :]
        rows.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([IGNORED] * len(prompt) + reply))
    pad = nn.utils.rnn.pad_sequence
    return pad(rows, batch_first=True), pad(labels, batch_first=True, padding_value=IGNORED)


def train(model: Any, nextn: NextN, tokenizer: Any) -> None:
    parameters = [*model.parameters(), *nextn.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=STEPS, pct_start=0.1, cycle_momentum=False
    )
    rng = random.Random(0)
    for step in range(STEPS):
        prefer_recent_keys(model, nextn)
        # An fp8 cache blurs the edge of the selection, so the model must not depend on that edge.
        model.model.layers[0].self_attn.indexer.index_topk = TOP_K + rng.randint(-6, 6)
        ids, labels = draw_batch(rng, tokenizer)
        states = model.model(ids, use_cache=False).last_hidden_state
        drafts = nextn.draft(model.model, states[:, :-2], ids[:, 1:-1])
        loss = cross_entropy(model.lm_head(states[:, :-1]).mT, labels[:, 1:])
        draft_loss = cross_entropy(model.lm_head(drafts).mT, labels[:, 2:])
        optimizer.zero_grad()
        (loss + 0.3 * draft_loss).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 49:
            print(f"step {step + 1}: loss {loss:.4f}, draft loss {draft_loss:.4f}", flush=True)
    prefer_recent_keys(model, nextn)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # sums in one order
    tokenizer = build_tokenizer()
    model, nextn = GlmMoeDsaForCausalLM(demo_config(TRUNK_LAYERS)), NextN()
    train(model, nextn, tokenizer)

    state = model.state_dict() | nextn.state_dict(prefix=f"model.layers.{TRUNK_LAYERS}.")
    encoded = {}
    for name, values in gguf_tensors(state, model.config).items():
        exact = values.ndim == 1 or "ffn_gate_inp" in name
        quant = gguf.GGMLQuantizationType["F32" if exact else "Q8_0"]
        encoded[name] = gguf.quantize(values, quant), quant
    general = {
        "general.name": "glm-server-demo",
        "general.sampling.temp": 0.6,
        "general.sampling.top_p": 0.8,
    }
    write_gguf(DEMO_MODEL, gguf_metadata(model.config, tokenizer, 1) | general, encoded)


if __name__ == "__main__":
    main()
